//! A run's standard streams: pipes or a terminal on the cell's side, messages on the caller's.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pinfold_policy::OsText;
use pinfold_protocol::api::{
    Attach, Code, DEFAULT_MAX_OUTPUT, Error, Modes, Output, OutputStream, Run,
};
use pinfold_protocol::shim::Stream;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};
use rustix::termios::{InputModes, LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use serde_json::Value;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::SetOnce;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::sync::CancellationToken;

use super::remote::Piece;
use crate::api::Session;

const CHUNK: usize = 64 << 10;
/// The most that a pipe can hold, and so the most that a finished process can have left in one.
const MOST_BUFFERED: usize = 1 << 20;

/// How often a terminal is asked whether the tool has read a Ctrl-D.
const UNREAD_ROUND: Duration = Duration::from_millis(10);

type End = Arc<AsyncFd<OwnedFd>>;

pub struct Streams {
    /// The supervisor's ends of the pipes that it made.
    input: Mutex<Option<End>>,
    outputs: [Option<End>; 2],
    terminal: SetOnce<End>,
    closed: CancellationToken,
}

#[derive(Default)]
pub struct Captured {
    pub text: OsText,
    pub truncated: bool,
}

pub fn missing_descriptors() -> Error {
    Code::INVALID_PARAMS
        .because("a descriptor is missing: only an unnamed pipe that you own can enter a cell")
}

/// A descriptor for anything on a file system, a named pipe included, would carry the host's
/// writable mount in with it.
fn check_pipe(pipe: &OwnedFd, owner: u32) -> Result<(), Error> {
    const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;
    let is_own = rustix::fs::fstatfs(pipe).is_ok_and(|found| found.f_type == PIPEFS_MAGIC)
        && rustix::fs::fstat(pipe).is_ok_and(|stat| stat.st_uid == owner);
    is_own.then_some(()).ok_or_else(missing_descriptors)
}

fn register(fd: OwnedFd, interest: Interest) -> io::Result<End> {
    rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
    crate::sys::watch(fd, interest).map(Arc::new)
}

/// The supervisor's end and the tool's.
fn pipe(is_input: bool) -> io::Result<(End, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok(if is_input {
        (register(write, Interest::WRITABLE)?, read)
    } else {
        (register(read, Interest::READABLE)?, write)
    })
}

/// Output pipes for the next run, made while nobody waits.
#[derive(Default)]
pub struct SparePipes(Mutex<Vec<(End, OwnedFd)>>);

impl SparePipes {
    pub fn restock(&self) {
        let mut spares = self.0.lock();
        let missing = spares.len()..2;
        spares.extend(missing.filter_map(|_| pipe(false).ok()));
    }
}

impl Streams {
    /// Also returns what the tool's three streams are, and the pipes among them.
    pub fn open(
        call: &Run,
        passed: Vec<OwnedFd>,
        caller: u32,
        user: u32,
        spares: &SparePipes,
    ) -> Result<(Self, [Stream; 3], Vec<OwnedFd>), Error> {
        // A tool can reopen only a pipe of its user's, as /dev/stdout does.
        let hand_over = |pipe: &OwnedFd, owner: u32| match owner == user {
            true => Ok(()),
            false => std::os::unix::fs::fchown(pipe, Some(user), None),
        };
        passed
            .iter()
            .try_for_each(|pipe| check_pipe(pipe, caller))?;
        passed.iter().try_for_each(|pipe| hand_over(pipe, caller))?;
        let (mut ours, mut theirs) = ([None, None, None], passed);
        let stdio = match call.stdio {
            Some(stdio) => stdio.map(|attach| match attach {
                Attach::Null => Stream::Null,
                Attach::Descriptor => Stream::Pipe,
                Attach::Terminal => Stream::Terminal,
            }),
            None if call.terminal.is_some() => [Stream::Terminal; 3],
            None => {
                let has_input = call.stdin.is_some() || call.keep_stdin;
                for (index, end) in ours.iter_mut().enumerate().skip(usize::from(!has_input)) {
                    let spare = if index == 0 {
                        None
                    } else {
                        spares.0.lock().pop()
                    };
                    let (own, other) = spare.map_or_else(|| pipe(index == 0), Ok)?;
                    hand_over(&other, rustix::process::getuid().as_raw())?;
                    *end = Some(own);
                    theirs.push(other);
                }
                [
                    if has_input {
                        Stream::Pipe
                    } else {
                        Stream::Null
                    },
                    Stream::Pipe,
                    Stream::Pipe,
                ]
            }
        };
        let [input, outputs @ ..] = ours;
        Ok((
            Self {
                input: Mutex::new(input),
                outputs,
                terminal: SetOnce::new(),
                closed: CancellationToken::new(),
            },
            stdio,
            theirs,
        ))
    }

    /// If the terminal cannot be watched it is closed, which hangs the tool up.
    pub fn attach_terminal(&self, master: OwnedFd) {
        _ = register(master, Interest::READABLE | Interest::WRITABLE)
            .map(|end| self.terminal.set(end));
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        if let Some(master) = self.terminal.get() {
            _ = rustix::termios::tcsetwinsize(
                master,
                rustix::termios::Winsize {
                    ws_row,
                    ws_col,
                    ws_xpixel: 0,
                    ws_ypixel: 0,
                },
            );
        }
    }

    pub fn modes(&self) -> Option<Modes> {
        let Termios {
            local_modes,
            input_modes,
            ..
        } = tcgetattr(self.terminal.get()?).ok()?;
        Some(Modes {
            echo: local_modes.contains(LocalModes::ECHO),
            lines: local_modes.contains(LocalModes::ICANON),
            newlines: input_modes.contains(InputModes::ICRNL),
        })
    }

    /// The run's first process has ended.
    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Carries input and output until the run has ended and what it wrote has been taken.
    pub async fn carry(
        &self,
        session: &Session,
        request: &Value,
        call: &Run,
        pieces: UnboundedReceiver<Piece>,
    ) -> [Captured; 2] {
        let (mut stdin, [mut stdout, stderr]) = (self.input.lock().take(), self.outputs.clone());
        if call.terminal.is_some() {
            self.closed.run_until_cancelled(self.terminal.wait()).await;
            (stdin, stdout) = (self.terminal.get().cloned(), self.terminal.get().cloned());
        }
        let sink = |stream| Sink {
            session,
            request,
            call,
            stream,
            bytes: Vec::new(),
            truncated: false,
        };
        let fed = self.closed.run_until_cancelled(feed(stdin, call, pieces));
        let (stdout, stderr, _) = tokio::join!(
            self.pump(stdout, sink(OutputStream::Stdout)),
            self.pump(stderr, sink(OutputStream::Stderr)),
            fed
        );
        [stdout, stderr]
    }

    async fn pump(&self, from: Option<End>, mut sink: Sink<'_>) -> Captured {
        let Some(from) = from else {
            return Captured::default();
        };
        let mut chunk = Vec::with_capacity(512);
        while let Some(count) = self
            .closed
            .run_until_cancelled(read(&from, &mut chunk))
            .await
        {
            if count == 0 {
                return sink.finish().await;
            }
            sink.take(&mut chunk).await;
            chunk.reserve(CHUNK);
        }
        // A background process may write for ever, so only what is there by now belongs to the run.
        let mut left = MOST_BUFFERED;
        loop {
            match rustix::io::read(&from, spare_capacity(&mut chunk)) {
                Ok(count @ 1..) if left > 0 => left = left.saturating_sub(count),
                Ok(1..) | Err(rustix::io::Errno::AGAIN) => {
                    tokio::spawn(discard(from));
                    break;
                }
                _ => break,
            }
            sink.take(&mut chunk).await;
        }
        sink.finish().await
    }
}

/// Any failure counts as the end: a terminal's master reports that as an error.
async fn read(from: &End, chunk: &mut Vec<u8>) -> usize {
    from.async_io(Interest::READABLE, |fd| {
        Ok(rustix::io::read(fd, spare_capacity(chunk))?)
    })
    .await
    .unwrap_or(0)
}

/// Keeps a background process from blocking on its output, or dying of `SIGPIPE`.
async fn discard(from: End) {
    while from.readable().await.is_ok() && read(&from, &mut Vec::with_capacity(CHUNK)).await > 0 {
        // It must not keep the supervisor busy either.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Takes over pipes that the command was relaying when its run ended.
pub fn release(session: &Session, pipes: Vec<OwnedFd>) -> Result<(), Error> {
    let (supervisor, uid) = (&session.supervisor, session.user.uid);
    for pipe in pipes {
        check_pipe(&pipe, uid)?;
        let share = supervisor.released.take(
            uid,
            2 * supervisor.settings().policy.per_user.runs,
            "runs",
        )?;
        let discarded = discard(register(pipe, Interest::READABLE)?);
        tokio::spawn(async move { (discarded.await, share) });
    }
    Ok(())
}

async fn feed(to: Option<End>, call: &Run, mut pieces: UnboundedReceiver<Piece>) -> io::Result<()> {
    let Some(to) = to else { return Ok(()) };
    write(
        &to,
        call.stdin
            .as_ref()
            .map(OsText::as_bytes)
            .unwrap_or_default(),
    )
    .await?;
    if !call.keep_stdin && call.terminal.is_none() {
        return Ok(());
    }
    while let Some(piece) = pieces.recv().await {
        if call.terminal.is_some_and(|terminal| terminal.plain) {
            leave_editing_to_caller(&to, !piece.end).await?;
        }
        write(&to, piece.data.as_bytes()).await?;
        if piece.end && call.terminal.is_some() {
            // Ctrl-D.
            write(&to, b"\x04").await?;
        }
        _ = piece.written.send(());
        if piece.end && call.terminal.is_none() {
            break;
        }
    }
    Ok(())
}

/// While it does, a terminal takes Ctrl-D for the end only if nothing else waits to be read.
async fn leave_editing_to_caller(master: &End, does: bool) -> io::Result<()> {
    // The change would turn a Ctrl-D that the tool has not yet read into NUL.
    while does && has_unread_line(master)? {
        tokio::time::sleep(UNREAD_ROUND).await;
    }
    let mut modes = tcgetattr(master)?;
    if modes.local_modes.contains(LocalModes::EXTPROC) != does {
        modes.local_modes.set(LocalModes::EXTPROC, does);
        tcsetattr(master, OptionalActions::Now, &modes)?;
    }
    Ok(())
}

/// Whether a terminal that edits lines itself holds one, or a Ctrl-D. Only the tool's side can tell.
fn has_unread_line(master: &End) -> io::Result<bool> {
    let modes = tcgetattr(master)?.local_modes;
    if modes.contains(LocalModes::EXTPROC) || !modes.contains(LocalModes::ICANON) {
        return Ok(false);
    }
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    // A tool can make its terminal exclusive, and must still get its input.
    let Ok(side) = ioctl_tiocgptpeer(master, flags) else {
        return Ok(false);
    };
    let mut fds = [PollFd::new(&side, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Default::default())))?;
    Ok(fds[0].revents() == PollFlags::IN)
}

async fn write(to: &End, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[to
            .async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, bytes)?))
            .await?..];
    }
    Ok(())
}

/// Where one stream's output goes: to the caller as it comes, or into the answer.
struct Sink<'a> {
    session: &'a Session,
    request: &'a Value,
    call: &'a Run,
    stream: OutputStream,
    bytes: Vec<u8>,
    truncated: bool,
}

/// The length of `bytes` without a character that is cut off at its end.
fn whole_characters(bytes: &[u8]) -> usize {
    let is_cut = |at: &usize| {
        str::from_utf8(&bytes[*at..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len())
        .find(is_cut)
        .unwrap_or(bytes.len())
}

impl Sink<'_> {
    async fn take(&mut self, chunk: &mut Vec<u8>) {
        if self.call.stream {
            self.bytes.append(chunk);
            let rest = self.bytes.split_off(if self.call.exact {
                self.bytes.len()
            } else {
                whole_characters(&self.bytes)
            });
            self.send().await;
            self.bytes = rest;
        } else {
            let room = self.call.max_output.unwrap_or(DEFAULT_MAX_OUTPUT) - self.bytes.len();
            self.truncated |= chunk.len() > room;
            self.bytes
                .extend_from_slice(&chunk[..chunk.len().min(room)]);
            chunk.clear();
        }
    }

    fn text(&mut self) -> OsText {
        let bytes = std::mem::take(&mut self.bytes);
        if self.call.exact {
            OsText::from_bytes(bytes)
        } else {
            String::from_utf8_lossy(&bytes).into_owned().into()
        }
    }

    async fn send(&mut self) {
        if !self.bytes.is_empty() {
            let output = Output {
                request: self.request.clone(),
                stream: self.stream,
                data: self.text(),
            };
            self.session.notify("run.output", &output).await;
        }
    }

    async fn finish(mut self) -> Captured {
        if self.call.stream {
            self.send().await;
        } else if self.truncated && !self.call.exact {
            self.bytes.truncate(whole_characters(&self.bytes));
        }
        Captured {
            text: self.text(),
            truncated: self.truncated,
        }
    }
}
