//! A caller's hold on a run in progress.

use nix::sys::signal::Signal;
use pinfold_policy::OsText;
use pinfold_protocol::api::{Code, Error};
use tokio::sync::{mpsc, oneshot};

pub enum Control {
    Signal(Signal),
    /// Rows and columns.
    Resize(u16, u16),
    Cancel,
}

/// A piece of standard input.
pub struct Piece {
    pub data: OsText,
    pub end: bool,
    pub written: oneshot::Sender<()>,
}

#[derive(Clone)]
pub struct Remote {
    controls: mpsc::Sender<Control>,
    /// Bounded by the connection, which counts each piece until it is written.
    input: mpsc::UnboundedSender<Piece>,
}

/// The run's side.
pub struct Inbound {
    pub controls: mpsc::Receiver<Control>,
    pub input: mpsc::UnboundedReceiver<Piece>,
}

impl Remote {
    pub fn new() -> (Self, Inbound) {
        let (controls, input) = (mpsc::channel(64), mpsc::unbounded_channel());
        (
            Self {
                controls: controls.0,
                input: input.0,
            },
            Inbound {
                controls: controls.1,
                input: input.1,
            },
        )
    }

    pub fn control(&self, control: Control) -> Result<(), Error> {
        self.controls.try_send(control).map_err(|_| {
            Code::CONFLICT.because("the run is ending, or has too many signals waiting")
        })
    }

    /// Queues the piece at once, and completes when the tool has room for it.
    pub fn feed(&self, data: OsText, end: bool) -> impl Future<Output = Result<(), Error>> + use<> {
        let (written, done) = oneshot::channel();
        _ = self.input.send(Piece { data, end, written });
        async {
            done.await.map_err(|_| {
                Code::CONFLICT.because(
                    "the run's input is closed; it stays open only with keep_stdin or a terminal",
                )
            })
        }
    }
}
