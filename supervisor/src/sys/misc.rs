//! Sockets, name services and the heap.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use pinfold_shim::sys::checked;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Has the runtime watch a descriptor.
pub fn watch(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, so it stays open, and no caller swaps it through `get_mut`.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// The supplementary groups that the peer had when it connected.
pub fn peer_groups(socket: impl AsFd) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 64];
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        let fd = socket.as_fd().as_raw_fd();
        // SAFETY: the kernel writes at most `bytes` bytes, then the length that it used or needs.
        let asked = checked(unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut bytes,
            )
        });
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        match asked {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            asked => return asked.map(|_| groups),
        }
    }
}

/// The socket that systemd opened for this process, once.
pub fn activated_socket() -> io::Result<Option<UnixListener>> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let fd = sd_notify::listen_fds()?
        .next()
        .filter(|_| !TAKEN.swap(true, Ordering::Relaxed));
    // SAFETY: systemd passed this descriptor to this very process, and nothing else claims it.
    Ok(fd.map(|fd| unsafe { UnixListener::from_raw_fd(fd) }))
}

/// A static binary cannot safely load glibc's name service modules, so it uses the built-in ones.
pub fn use_built_in_name_services() {
    static ONCE: Once = Once::new();
    #[cfg(target_env = "gnu")]
    ONCE.call_once(|| {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        for (database, services) in [
            (c"passwd", c"files"),
            (c"group", c"files"),
            (c"hosts", c"files dns"),
        ] {
            // SAFETY: both strings are static, and this runs before any lookup.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    });
}

/// A heap for each thread costs a short-lived process more than the contention that it saves.
pub fn share_one_heap() {
    // SAFETY: the call takes no pointer, and glibc locks around it.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}
