//! Many calls at once, over one connection to the supervisor.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pinfold_client::protocol::{Call, Cancel, Code, Error, MAX_MESSAGE};
use pinfold_client::{ClientError, Incoming, Outgoing};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

#[derive(Clone)]
pub struct Calls(Arc<Shared>);

struct Shared {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Incoming>>>,
    last_id: AtomicU64,
}

/// A call that is given up ends its run, if it is one.
struct Pending<'a>(&'a Shared, u64);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.0.waiting.lock().remove(&self.1).is_some() {
            _ = pinfold_protocol::wire::encode(&Outgoing::new(
                None,
                &Cancel {
                    request: self.1.into(),
                },
            ))
            .map(|line| self.0.outbox.send(line));
        }
    }
}

impl Calls {
    /// The future drives the connection, and completes when it is lost.
    pub fn over(
        socket: std::os::unix::net::UnixStream,
    ) -> std::io::Result<(Self, impl Future<Output = anyhow::Error>)> {
        socket.set_nonblocking(true)?;
        let (from, mut to) = tokio::net::UnixStream::from_std(socket)?.into_split();
        let (outbox, mut queued) = mpsc::unbounded_channel::<Vec<u8>>();
        let shared = Arc::new(Shared {
            outbox,
            waiting: Mutex::default(),
            last_id: AtomicU64::new(0),
        });
        let calls = Self(shared.clone());
        tokio::spawn(async move {
            while let Some(line) = queued.recv().await
                && to.write_all(&line).await.is_ok()
            {}
        });
        let read = async move {
            let mut lines = BufReader::new(from).lines();
            while let Some(line) = lines.next_line().await? {
                let incoming: Incoming = serde_json::from_str(&line)?;
                match incoming.id {
                    Some(id) => {
                        _ = shared
                            .waiting
                            .lock()
                            .remove(&id)
                            .map(|waiter| waiter.send(incoming))
                    }
                    None => _ = incoming.body::<serde::de::IgnoredAny>()?,
                }
            }
            anyhow::Ok(())
        };
        Ok((calls, async {
            read.await
                .err()
                .unwrap_or_else(|| anyhow::anyhow!("the supervisor closed the connection"))
        }))
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Answer, Error> {
        let (id, (waiter, answer)) = (self.0.last_id.fetch_add(1, Relaxed), oneshot::channel());
        let line = pinfold_protocol::wire::encode(&Outgoing::new(Some(id), call))?;
        if line.len() > MAX_MESSAGE {
            return Err(Code::TOO_LARGE.because("the arguments are longer than 8 MiB"));
        }
        self.0.waiting.lock().insert(id, waiter);
        let _pending = Pending(&self.0, id);
        _ = self.0.outbox.send(line);
        answer
            .await
            .map_err(|lost| Code::INTERNAL.because(lost))?
            .body()
            .map_err(|error| match error {
                ClientError::Refused(error) => error,
                other => Code::INTERNAL.because(other),
            })
    }
}
