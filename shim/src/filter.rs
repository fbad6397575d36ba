//! Compiles the table of system calls to a seccomp filter.
//!
//! Every trapped call waits for the broker. One that is refused never runs whatever the
//! broker does: it waits while that stalls, and fails once the listener is closed.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ERRNO,
    SECCOMP_RET_USER_NOTIF, seccomp_data, sock_filter,
};
use pinfold_policy::posture::Seccomp;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::sys;
use pinfold_protocol::syscalls::{Keys, NEWEST_CALL, Test, table};

/// seccompiler has no notify action, so this one stands in and is rewritten.
const MARKER: SeccompAction = SeccompAction::Trace(0);

/// Calls from this number up are the x32 ABI's, which shares its architecture with x86-64.
const X32: u32 = 0x4000_0000;

pub fn install(rules: Seccomp, keys: Keys) -> Result<OwnedFd> {
    let program = compile(rules, keys).context("compiling the seccomp filter")?;
    sys::install_filter(&program).context(
        "installing the seccomp filter, which needs Linux 5.19 and no other seccomp listener above Pinfold (WSL2 and some container runtimes hold one)",
    )
}

/// For a process that only wants to know whether it could, and then exits.
pub fn try_filter() -> Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    install(
        Seccomp {
            spawn: true,
            mediate_connect: false,
            brokered: false,
            limits_programs: false,
        },
        Keys::random()?,
    )
    .map(drop)
}

fn op(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    }
}

fn load(offset: usize) -> sock_filter {
    op(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0, 0)
}

/// The kernel compiles the filter for each cell, at a cost by the instruction. So rows with no
/// condition, or with one on flags, get the few that they need, and seccompiler takes the rest.
fn compile(rules: Seccomp, keys: Keys) -> Result<Vec<sock_filter>> {
    let (number, trap) = (
        load(offset_of!(seccomp_data, nr)),
        op(BPF_RET, SECCOMP_RET_USER_NOTIF, 0, 0),
    );
    let (mut by_flags, mut always) = (Vec::new(), Vec::new());
    let mut others = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for row in table(rules, keys) {
        match row.when[..] {
            [] => always.push(row.number as u32),
            [Test::Any(index, bits)] => by_flags.extend([
                op(BPF_JMP | BPF_JEQ, row.number as u32, 0, 4),
                // The low half, as both architectures are little-endian.
                load(offset_of!(seccomp_data, args) + 8 * usize::from(index)),
                op(BPF_JMP | BPF_JSET, bits, 0, 1),
                trap,
                number,
            ]),
            _ => others.entry(row.number).or_default().push(SeccompRule::new(
                row.when.into_iter().map(condition).collect::<Result<_>>()?,
            )?),
        }
    }
    let others = SeccompFilter::new(
        others,
        SeccompAction::Allow,
        MARKER,
        std::env::consts::ARCH.try_into()?,
    )?;
    let others = BpfProgram::try_from(others)?;

    // seccompiler's program begins by comparing the architecture, in its second instruction.
    let native = others[1].k;
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        op(BPF_JMP | BPF_JEQ, native, 0, 2),
        number,
        op(BPF_JMP | BPF_JGE, X32, 0, 1),
        trap,
        op(BPF_JMP | BPF_JGE, NEWEST_CALL + 1, 1, 0),
        // It keeps its flags in memory, out of the filter's sight. Callers fall back to `clone`.
        op(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
        op(BPF_RET, SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    ];
    program.extend(by_flags);
    // Each of these jumps to the trap after the last of them, which the last skips if it fails.
    for (left, call) in always.into_iter().enumerate().rev() {
        program.push(op(
            BPF_JMP | BPF_JEQ,
            call,
            left.try_into()?,
            u8::from(left == 0),
        ));
    }
    program.push(trap);
    program.extend(others.into_iter().map(|step| {
        match u32::from(step.code) == BPF_RET && step.k == u32::from(MARKER) {
            true => trap,
            false => op(step.code.into(), step.k, step.jt, step.jf),
        }
    }));
    Ok(program)
}

fn condition(test: Test) -> Result<SeccompCondition> {
    let (index, length, comparison, value) = match test {
        Test::Is(index, value) => (index, Dword, SeccompCmpOp::Eq, value.into()),
        Test::IsNot(index, value) => (index, Dword, SeccompCmpOp::Ne, value.into()),
        Test::Masked(index, mask, value) => (
            index,
            Dword,
            SeccompCmpOp::MaskedEq(mask.into()),
            value.into(),
        ),
        Test::Not(index, value) => (index, Qword, SeccompCmpOp::Ne, value),
        Test::Any(..) => anyhow::bail!("a test for any of several bits must be its row's only one"),
    };
    Ok(SeccompCondition::new(index, length, comparison, value)?)
}
