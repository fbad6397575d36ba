//! Which code answers each trapped call.

use pinfold_policy::{EffectClass, Rule};
use pinfold_protocol::syscalls::Trap;
use rustix::io::{Errno, Result};

use crate::call::{Broker, Call, Session};
use crate::locks::Locks;
use crate::make::{metadata, names, open, rename};
use crate::sys::{Answer, Trapped};
use crate::tool::{Cache, Tool};
use crate::{held, programs, sockets};

pub fn answer(broker: &Broker, locks: &Locks, cache: &Cache, trapped: Trapped) -> Result<Answer> {
    let row = trapped.number.and_then(|number| {
        broker
            .table
            .iter()
            .find(|row| row.matches(number, &trapped.args))
    });
    let call = Call {
        session: Session::new(broker, locks),
        tool: Tool::new(&broker.processes, cache, trapped),
        operation: row.map_or("foreign ABI", |row| row.name),
    };
    match row {
        Some(row) => route(&call, row.trap),
        None => {
            let advice = "Only this machine's native system calls are offered. Use a 64-bit build of the program.";
            call.deny(call.posture().denial_with(
                Rule::SystemCall,
                call.operation,
                call.tool.program(),
                advice,
            ));
            Err(Errno::NOSYS)
        }
    }
}

fn route(call: &Call, trap: Trap) -> Result<Answer> {
    let (broker, posture, args) = (call.broker, call.posture(), &call.tool.call.args);
    let refuse = |denial| {
        call.deny(denial);
        Err(Errno::PERM)
    };
    held::before_call(call, trap)?;
    match trap {
        Trap::Open(at, flags) => open::open(call, at, flags),
        Trap::OpenHow => open::open_how(call),
        Trap::Truncate(at) => open::truncate(call, at),
        Trap::MakeFolder(at) => names::make_folder(call, at),
        Trap::MakeNode(at) => names::make_node(call, at),
        Trap::Symlink(at) => names::symlink(call, at),
        Trap::Link(from, to, flags) => names::link(call, from, to, flags.of(args)),
        Trap::Remove(at, flags) => names::remove(call, at, flags.of(args)),
        Trap::Bind => names::bind(call),
        Trap::Rename(from, to, flags) => rename::rename(call, from, to, flags.of(args)),
        Trap::Alter(subject, attribute, value) => metadata::alter(call, subject, attribute, value),
        Trap::Connect => sockets::connect(call),
        Trap::Exec(at) => {
            programs::note(call, at);
            Ok(Answer::Continue)
        }
        Trap::Umask => {
            broker.processes.on_umask(&call.tool.call);
            Ok(Answer::Continue)
        }
        Trap::Handler => {
            broker.tracer.on_handler(&call.tool);
            Ok(Answer::Continue)
        }
        Trap::Trace => broker.tracer.on_debugger(&call.tool, &broker.listener),
        Trap::Missing(errno) => Err(Errno::from_raw_os_error(errno)),
        Trap::Spawn => refuse(posture.denial(
            EffectClass::ProcessSpawn.into(),
            call.operation,
            call.tool.program(),
        )),
        Trap::Hypervisor if posture.denies(EffectClass::EnclosureControl) => {
            refuse(posture.denial(
                EffectClass::EnclosureControl.into(),
                call.operation,
                "vsock",
            ))
        }
        Trap::Hypervisor => refuse(posture.denial(Rule::SystemCall, call.operation, "vsock")),
        Trap::Refuse(advice) => refuse(posture.denial_with(
            Rule::SystemCall,
            call.operation,
            call.tool.program(),
            advice,
        )),
    }
}
