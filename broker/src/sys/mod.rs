//! Safe wrappers for the system calls that no library offers. All of the broker's `unsafe` is here.

mod listener;
mod misc;
pub mod ptrace;

pub use listener::{Answer, Listener, Trapped};
pub use misc::{
    bind_raw, connect_raw, hard_and_soft_limit, has_writer, make_interruptible, set_inode_flags,
};
use rustix::io::Errno;

/// Turns the C convention, -1 and `errno`, into a result.
fn checked<T: PartialEq + From<i8>>(returned: T) -> Result<T, Errno> {
    if returned == T::from(-1) {
        Err(errno_of(std::io::Error::last_os_error()))
    } else {
        Ok(returned)
    }
}

pub fn errno_of(error: impl Into<std::io::Error>) -> Errno {
    Errno::from_io_error(&error.into()).unwrap_or(Errno::IO)
}
