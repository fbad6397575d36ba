//! Finds out whether a listening socket is the cell's own, by the kernel's socket diagnostics.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

pub enum Name<'a> {
    /// With its leading NUL.
    Abstract(&'a [u8]),
    File {
        device: u64,
        inode: u64,
    },
}

// From <linux/sock_diag.h>, <linux/inet_diag.h> and <linux/unix_diag.h>.
const BY_FAMILY: u16 = 20;
const LISTENING: u32 = 1 << 10;
const SHOW_NAME_AND_FILE: u32 = 1 | 2;
const ATTRIBUTE_NAME: u16 = 0;
const ATTRIBUTE_FILE: u16 = 1;
const HEADER: usize = 16;
const SOCKET: usize = 16;

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Netlink's records: each begins with its length, and is padded to four bytes.
fn records(mut rest: &[u8], length: fn(&[u8]) -> Option<usize>) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let record = rest.get(..length(rest).filter(|length| *length >= 4)?)?;
        rest = rest
            .get(record.len().next_multiple_of(4)..)
            .unwrap_or_default();
        Some(record)
    })
}

impl Name<'_> {
    fn is_in(&self, attribute: &[u8]) -> bool {
        match (self, half(attribute, 2), &attribute[4..]) {
            (Self::Abstract(name), Some(ATTRIBUTE_NAME), value) => value == *name,
            (Self::File { device, inode }, Some(ATTRIBUTE_FILE), value) => {
                let kernel_device = rustix::fs::major(*device) << 20 | rustix::fs::minor(*device);
                (word(value, 0), word(value, 4)) == (Some(*inode as u32), Some(kernel_device))
            }
            _ => false,
        }
    }
}

/// Asks about the network namespace that it was opened in.
pub struct Diagnostics(pub OwnedFd);

impl Diagnostics {
    pub fn open() -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            Some(netlink::SOCK_DIAG),
        )?))
    }

    /// Visits the record of each listening socket of a family. `rest` is the end of the query.
    fn each_listener(
        &self,
        family: i32,
        protocol: i32,
        rest: &[u8],
        mut visit: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let (length, flags) = (
            (HEADER + 8 + rest.len()) as u32,
            (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
        );
        let header = [
            &length.to_ne_bytes()[..],
            &BY_FAMILY.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
        ]
        .concat();
        let query = [
            &header[..],
            &[family as u8, protocol as u8, 0, 0],
            &LISTENING.to_ne_bytes(),
            rest,
        ]
        .concat();
        rustix::net::send(&self.0, &query, SendFlags::empty())?;
        let mut buffer = vec![0; 32 << 10];
        loop {
            let (length, _) = rustix::net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            for message in records(&buffer[..length], |rest| Some(word(rest, 0)? as usize)) {
                match half(message, 4).map(i32::from) {
                    Some(libc::NLMSG_DONE) if word(message, HEADER) == Some(0) => return Ok(()),
                    Some(kind) if kind == i32::from(BY_FAMILY) => {
                        visit(message.get(HEADER..).unwrap_or_default())
                    }
                    _ => {
                        return Err(io::Error::other(
                            "the kernel has no diagnostics for these sockets",
                        ));
                    }
                }
            }
        }
    }

    pub fn has_tcp_listener(&self, port: u16) -> bool {
        let mut found = false;
        for family in [libc::AF_INET, libc::AF_INET6] {
            _ = self.each_listener(family, libc::IPPROTO_TCP, &[0; 48], |socket| {
                found |= half(socket, 4) == Some(port.to_be())
            });
        }
        found
    }
}

/// The inodes of the Unix sockets that listen under a name, in this thread's network namespace.
pub fn listeners(name: &Name) -> io::Result<Vec<u32>> {
    let (mut found, rest) = (
        Vec::new(),
        [&[0; 4][..], &SHOW_NAME_AND_FILE.to_ne_bytes(), &[0; 8]].concat(),
    );
    Diagnostics::open()?.each_listener(libc::AF_UNIX, 0, &rest, |socket| {
        let mut attributes = records(socket.get(SOCKET..).unwrap_or_default(), |rest| {
            Some(half(rest, 0)?.into())
        });
        if attributes.any(|attribute| name.is_in(attribute)) {
            found.extend(word(socket, 4));
        }
    })?;
    Ok(found)
}

/// Whether a process in the cell's `/proc` has the socket open.
pub fn is_held_in_cell(socket: u32) -> bool {
    let wanted = format!("socket:[{socket}]");
    let entries =
        |folder: std::path::PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries("/proc".into())
        .filter(|process| process.file_name().as_encoded_bytes()[0].is_ascii_digit())
        .flat_map(|process| entries(process.path().join("fd")))
        .any(|fd| {
            std::fs::read_link(fd.path()).is_ok_and(|target| target.as_os_str() == wanted.as_str())
        })
}
