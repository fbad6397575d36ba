//! The JSON-RPC sockets: the operators', and the one inside each space's cell.

mod connection;
mod foreign;
mod harness;
mod held;
mod methods;
mod session;
mod spaces;

use std::io;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use pinfold_policy::host::Identity;
use pinfold_protocol::api::{Code, Error};
pub use session::Session;
use tokio_util::sync::CancellationToken;

use crate::quota::Quota;
use crate::store::StoredSpace;
use crate::{Supervisor, accounts};

/// For each cell.
const MOST_AGENT_CONNECTIONS: usize = 16;

/// Hands each connection to `admit`, until `until` is cancelled.
fn accept(
    listener: UnixListener,
    until: CancellationToken,
    admit: impl Fn(UnixStream) + Send + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    tokio::spawn(async move {
        while let Some(accepted) = until.run_until_cancelled(listener.accept()).await {
            match accepted.and_then(|(socket, _)| socket.into_std()) {
                Ok(socket) => admit(socket),
                // Out of descriptors, most likely. Some will come free.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
            tokio::task::yield_now().await;
        }
        // Connections that were never accepted can hold descriptors too.
        foreign::close(listener);
    });
    Ok(())
}

pub fn serve_operators(supervisor: &Arc<Supervisor>, listener: UnixListener) -> io::Result<()> {
    let supervisor = supervisor.clone();
    accept(listener, supervisor.draining.clone(), move |socket| {
        let admitted = accounts::peer(&socket)
            .map_err(Error::from)
            .and_then(|(user, pid)| {
                if !accounts::is_root() && user.uid != rustix::process::getuid().as_raw() {
                    return Err(Code::FORBIDDEN
                        .because("this daemon is not root's, so it serves only its own user"));
                }
                let share = supervisor.connections.take(
                    user.uid,
                    supervisor.settings().policy.per_user.connections.get(),
                    "connections",
                )?;
                Ok((user, pid, share))
            });
        match admitted {
            Ok((user, pid, share)) => {
                let served = connection::serve(Session::new(&supervisor, socket, user, pid, None));
                tokio::spawn(async move { (served.await, share) });
            }
            Err(error) => connection::turn_away(socket, error),
        }
    })
}

pub fn serve_agents(
    supervisor: &Arc<Supervisor>,
    listener: UnixListener,
    space: &StoredSpace,
    closing: CancellationToken,
) -> io::Result<()> {
    let (supervisor, space, held) = (Arc::downgrade(supervisor), space.clone(), Quota::default());
    accept(listener, closing, move |socket| {
        let (Some(supervisor), Ok(share)) = (
            supervisor.upgrade(),
            held.take(0, MOST_AGENT_CONNECTIONS, "connections"),
        ) else {
            return connection::turn_away(
                socket,
                Code::OVER_QUOTA.because(format_args!(
                    "a cell has at most {MOST_AGENT_CONNECTIONS} connections"
                )),
            );
        };
        let served = connection::serve(Session::new(
            &supervisor,
            socket,
            space.definition.owner.clone(),
            0,
            Some(space.id),
        ));
        tokio::spawn(async move { (served.await, share) });
    })
}

/// Serves the process that the supervisor is embedded in.
pub async fn serve_caller(supervisor: &Arc<Supervisor>, socket: UnixStream, user: Identity) {
    connection::serve(Session::new(
        supervisor,
        socket,
        user,
        std::process::id() as i32,
        None,
    ))
    .await;
}
