//! Compiles the table of system calls to a seccomp filter.
//!
//! Every trapped call waits for the supervisor. One that is refused never runs whatever the
//! supervisor does: it waits while that stalls, and fails once the listener is closed.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ERRNO,
    SECCOMP_RET_USER_NOTIF, sock_filter,
};
use pinfold_policy::posture::Seccomp;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::sys;
use crate::syscalls::{Keys, Test, table};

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
    install(Seccomp { spawn: true, mediate_connect: false }, Keys::random()?).map(drop)
}

fn compile(rules: Seccomp, keys: Keys) -> Result<Vec<sock_filter>> {
    let mut by_number = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for row in table(rules, keys) {
        let alternatives = by_number.entry(row.number).or_default();
        if !row.when.is_empty() {
            alternatives.push(SeccompRule::new(
                row.when.into_iter().map(condition).collect::<Result<_, _>>()?,
            )?);
        }
    }
    let filter = SeccompFilter::new(
        by_number,
        SeccompAction::Allow,
        MARKER,
        std::env::consts::ARCH.try_into()?,
    )?;
    let body = BpfProgram::try_from(filter)?;

    let op = |code: u32, k: u32, jt: u8, jf: u8| sock_filter { code: code as u16, jt, jf, k };
    // seccompiler's program begins by comparing the architecture, in its second instruction.
    let native = body[1].k;
    let prologue = [
        op(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, arch) as u32, 0, 0),
        op(BPF_JMP | BPF_JEQ, native, 0, 2),
        op(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0, 0),
        op(BPF_JMP | BPF_JGE, X32, 0, 1),
        op(BPF_RET, SECCOMP_RET_USER_NOTIF, 0, 0),
        // These keep their flags in memory, out of the filter's sight. Callers fall back to the older calls.
        op(BPF_JMP | BPF_JEQ, libc::SYS_openat2 as u32, 1, 0),
        op(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 0, 1),
        op(BPF_RET, SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    ];
    let body = body.into_iter().map(|step| {
        let marked = u32::from(step.code) == BPF_RET && step.k == u32::from(MARKER);
        op(step.code.into(), if marked { SECCOMP_RET_USER_NOTIF } else { step.k }, step.jt, step.jf)
    });
    Ok(prologue.into_iter().chain(body).collect())
}

fn condition(test: Test) -> Result<SeccompCondition, seccompiler::BackendError> {
    match test {
        Test::Is(index, value) => {
            SeccompCondition::new(index, Dword, SeccompCmpOp::Eq, value.into())
        }
        Test::IsNot(index, value) => {
            SeccompCondition::new(index, Dword, SeccompCmpOp::Ne, value.into())
        }
        Test::Masked(index, mask, value) => {
            SeccompCondition::new(index, Dword, SeccompCmpOp::MaskedEq(mask.into()), value.into())
        }
        Test::Not(index, value) => SeccompCondition::new(index, Qword, SeccompCmpOp::Ne, value),
    }
}
