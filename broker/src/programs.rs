//! Records each program that starts, and explains one that the kernel will not execute.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use pinfold_policy::{EffectClass, OsText, Redactor};
use pinfold_protocol::broker::{Program, Reply, Report, Request};
use pinfold_protocol::shim::Tag;
use pinfold_protocol::syscalls::At;
use rustix::fs::{FileType, ResolveFlags};
use rustix::io::Errno;

use crate::call::Call;
use crate::judge::Named;
use crate::place::{Last, Walk};
use crate::tool::Tool;

/// Past this many processes, those that have ended are forgotten.
const MOST_REMEMBERED: usize = 16 << 10;
const MOST_ARGUMENTS: usize = 64;
const MOST_VARIABLES: usize = 512;
const MOST_BYTES: usize = 4096;

/// The processes that have started a program.
#[derive(Default)]
pub struct Started(HashSet<(Option<Tag>, i32)>);

impl Started {
    fn add(&mut self, tag: Option<Tag>, pid: i32) {
        if self.0.len() >= MOST_REMEMBERED {
            self.0.retain(|(_, pid)| crate::tool::is_alive(*pid));
        }
        self.0.insert((tag, pid));
    }
}

impl Tool<'_> {
    /// The first entries of a list of pointers that ends with a null.
    fn pointers(&self, address: u64, most: usize) -> Vec<u64> {
        let mut bytes = vec![0; 8 * most];
        let length = self.memory(address, &mut bytes).unwrap_or(0);
        let pointers = bytes[..length]
            .as_chunks()
            .0
            .iter()
            .map(|bytes| u64::from_ne_bytes(*bytes));
        pointers.take_while(|pointer| *pointer != 0).collect()
    }

    /// Adds the secrets of the program's environment, which a script may have read from a file.
    /// What a tool calls a secret hides only this program's arguments.
    fn learn_environment(&self, address: u64, mut redactor: Redactor) -> Redactor {
        let pointers = self.pointers(address, MOST_VARIABLES);
        let starts = self.starts(&pointers);
        for (index, pointer) in pointers.into_iter().enumerate() {
            let name = starts.get(index).and_then(|start| {
                str::from_utf8(&start[..start.iter().position(|byte| *byte == b'=')?]).ok()
            });
            if name.is_none_or(Redactor::is_secret_variable)
                && let Ok((entry, _)) = self.start_of_string(pointer)
                && let Some((name, value)) = String::from_utf8_lossy(&entry).split_once('=')
            {
                redactor.learn(name, value);
            }
        }
        redactor
    }

    fn argv(&self, address: u64) -> Vec<String> {
        let (mut argv, mut bytes) = (Vec::new(), 0);
        for pointer in self.pointers(address, MOST_ARGUMENTS + 1) {
            let word = self.string(pointer).unwrap_or_else(|_| vec![0; MOST_BYTES]);
            bytes += word.len();
            // A word that was cut could end in half of a secret, which would not be recognised.
            if argv.len() == MOST_ARGUMENTS || bytes >= MOST_BYTES {
                argv.push("[more]".into());
                break;
            }
            argv.push(String::from_utf8_lossy(&word).into_owned());
        }
        argv
    }
}

/// The program that a call would start. A search of `PATH` tries many names that are none.
fn program(call: &Call, at: At) -> Option<PathBuf> {
    let named = Named::read(call, at).ok()?;
    if named.text.is_empty() {
        return call.tool.link(format_args!("fd/{}", named.from)).ok();
    }
    match Walk::new(&call.tool, ResolveFlags::empty()).resolve(
        named.from,
        &named.text,
        Last::Follow,
    ) {
        Ok((place, found)) if !place.is_nameless() || found.is_none() => found
            .is_some_and(|it| it.kind == FileType::RegularFile && it.mode & 0o111 != 0)
            .then_some(place.path),
        Err(Errno::NOENT | Errno::NOTDIR) => None,
        _ => Some(OsText::from_bytes(named.text).to_path_buf()),
    }
}

/// Whether Landlock lets a run start this, although it is none of the preset's helpers.
fn is_runs_own(call: &Call, program: &Path) -> bool {
    let is_program = |own: &PathBuf| own.canonicalize().is_ok_and(|own| own == program);
    let start = |tag| call.broker.link.ask(Request::StartOf(tag), &[]);
    *call.tool.program() == *program
        || matches!(call.tool.tag().map(start), Some(Reply::Start(start)) if start.own_programs().iter().any(is_program))
}

pub fn note(call: &Call, at: At) {
    let (tool, posture) = (&call.tool, call.posture());
    let Some(program) = program(call, at) else {
        return;
    };
    if let Some(denial) = posture.refuses_to_execute(&program) {
        return call.deny(denial);
    }
    if let Some(helpers) = &posture.landlock.executable
        && program.exists()
        && !helpers.iter().any(|helper| program.starts_with(helper))
        && !is_runs_own(call, &program)
    {
        return call.deny(posture.denial(
            EffectClass::ProcessSpawn.into(),
            "exec",
            OsText::from(program),
        ));
    }
    let (tag, pid, started) = (tool.tag(), tool.call.thread, &call.broker.started);
    let parent = tool
        .ancestors(call.broker.shim)
        .find(|ancestor| started.lock().0.contains(&(tag, *ancestor)));
    started.lock().add(tag, pid);
    let redactor = tool.learn_environment(call.argument(at.1 + 2), Redactor::default());
    let mut program = program.to_string_lossy().into_owned();
    program.truncate(program.floor_char_boundary(MOST_BYTES));
    let argv = redactor.arguments(tool.argv(call.argument(at.1 + 1)));
    call.broker.link.send(&Report::Program(
        tag,
        Program {
            pid,
            parent,
            program,
            argv,
        },
    ));
}
