//! Records each program that starts, and explains one that the kernel will not execute.

use std::path::Path;

use pinfold_policy::{EffectClass, OsText, Redactor};
use pinfold_protocol::api::EventKind;
use pinfold_protocol::syscalls::At;
use rustix::fs::FileType;
use serde_json::json;

use super::Warden;
use super::tool::Tool;

const MOST_ARGUMENTS: usize = 64;
const MOST_VARIABLES: usize = 512;
const MOST_BYTES: usize = 4096;

impl Tool {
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
                && let Ok(entry) = self.string(pointer)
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
            let word = self.string(pointer).unwrap_or_default();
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

impl Warden {
    pub(super) fn note_program(&self, tool: &Tool, at: At) {
        let program = match tool.place(at, true) {
            Ok(place)
                if place.kind() == Some(FileType::RegularFile)
                    && place.found.is_some_and(|stat| stat.mode & 0o111 != 0) =>
            {
                place.path
            }
            // A search of PATH tries many names that do not exist.
            Ok(_) => return,
            Err(lost) if lost.heading.is_some() => return,
            Err(_) => match (tool.string(tool.call.args[at.1]), at.0) {
                (Ok(path), Some(fd)) if path.is_empty() => tool
                    .link(format_args!("fd/{}", tool.call.args[fd] as i32))
                    .unwrap_or_default(),
                (path, _) => OsText::from_bytes(path.unwrap_or_default()).to_path_buf(),
            },
        };
        let tag = tool.tag();
        if let Some(denial) = self.posture.refuses_to_execute(&program) {
            return self.ledger.deny(tag, denial);
        }
        if let Some(helpers) = &self.posture.landlock.executable {
            let is_program = |own: &Path| own.canonicalize().is_ok_and(|own| own == program);
            let is_own = || {
                tag.and_then(|tag| self.ledger.start_of(tag))
                    .is_some_and(|start| start.own_programs().iter().any(|own| is_program(own)))
            };
            if program.exists()
                && !helpers.iter().any(|helper| program.starts_with(helper))
                && program != *tool.program()
                && !is_own()
            {
                return self.deny(
                    tool,
                    self.posture.denial(
                        EffectClass::ProcessSpawn.into(),
                        "exec",
                        OsText::from(program),
                    ),
                );
            }
        }
        self.ledger.note(tag, None, EventKind::Program, |redactor| {
            let pid = tool.call.thread;
            let parent = self.ledger.add_process(tag, pid, tool.ancestors(self.shim.0));
            let informed = tool.learn_environment(tool.call.args[at.1 + 2], redactor.clone());
            let argv = informed.arguments(tool.argv(tool.call.args[at.1 + 1]));
            json!({ "pid": pid, "parent": parent, "program": redactor.text(&program.to_string_lossy()), "argv": argv })
        });
    }
}
