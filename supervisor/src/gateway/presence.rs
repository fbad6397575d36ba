//! Whether the tool behind a connection still waits for its answer.
//!
//! The connection cannot say: the close of a tool that was killed queues behind the body that it
//! sent, which nobody reads while the request waits. The cell's table of sockets shows it at once.

use std::time::Duration;

use rustix::process::Pid;

const ROUND: Duration = Duration::from_secs(1);
const ESTABLISHED: &str = "01";

#[derive(Clone, Copy)]
pub struct Presence {
    pub shim: Pid,
    /// The tool's end of the connection, and the gateway's.
    pub ports: [u16; 2],
}

impl Presence {
    pub fn holds(self) -> bool {
        let [near, far] = self.ports.map(|port| format!(":{port:04X}"));
        let is_open = |row: &str| match row.split_whitespace().take(4).collect::<Vec<_>>()[..] {
            [_, local, remote, ESTABLISHED] => local.ends_with(&near) && remote.ends_with(&far),
            _ => false,
        };
        // A table that changes while it is read can skip a row, so each is read twice.
        ["tcp", "tcp6"].repeat(2).into_iter().any(|table| {
            std::fs::read_to_string(format!("/proc/{}/net/{table}", self.shim.as_raw_nonzero()))
                .is_ok_and(|rows| rows.lines().any(is_open))
        })
    }

    pub async fn ends(self) {
        loop {
            tokio::time::sleep(ROUND).await;
            if !self.holds() {
                return;
            }
        }
    }
}
