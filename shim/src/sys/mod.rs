//! Safe wrappers for the system calls that no library offers. All of the shim's `unsafe` is here.

mod kernel;
mod process;

pub use kernel::{Reach, set_mount_flags};
pub(crate) use kernel::{add_loopback_address, install_filter, landlock_version, loopback_up};
pub use process::{Exec, Group, Program, Step};
pub(crate) use process::{
    Waited, close_from, default_signals, fork, fork_namespace, rename_process, tag_of, wait_any,
};

/// Turns the C convention, -1 and `errno`, into a result.
pub fn checked<T: PartialEq + From<i8>>(returned: T) -> std::io::Result<T> {
    if returned == T::from(-1) {
        Err(std::io::Error::last_os_error())
    } else {
        Ok(returned)
    }
}
