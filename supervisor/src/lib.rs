//! The supervisor: takes calls, keeps cells, and records what happens in them.
//!
//! A call enters at `api`. A run goes on through `run`, which asks `survey` for its posture and
//! `cell` for a place to start. A cell's broker and `gateway` report to its `ledger`, and all
//! that lasts is in `store`.

pub mod accounts;
mod api;
mod cell;
pub mod daemon;
pub mod embedded;
mod gates;
mod gateway;
mod held;
mod ledger;
mod line;
mod quota;
mod run;
mod settings;
mod store;
mod survey;
#[allow(unsafe_code)]
mod sys;
mod upkeep;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
pub use cell::controllers;
pub use gateway::tls_provider;
use parking_lot::Mutex;
use pinfold_policy::host::Platform;
use pinfold_protocol::api::{Code, Error, EventKind};
use rustix::process::{Resource, Rlimit};
pub use settings::Settings;
pub use store::Lifetime;
pub use sys::use_built_in_name_services;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::cell::{Image, Pool};
use crate::quota::Quota;
use crate::store::{Event, Store, Subject};
use crate::survey::Surveys;

/// Searches of the trail that one user may have in progress, a thread each.
const MOST_READERS: usize = 32;

/// Where a supervisor finds its policy and keeps its state.
#[derive(Debug, Clone)]
pub struct Home {
    pub state: PathBuf,
    pub policy: Option<PathBuf>,
}

pub(crate) struct Supervisor {
    store: Arc<Store>,
    home: Home,
    lifetime: Lifetime,
    settings: Mutex<Arc<Settings>>,
    platform: Platform,
    /// The state folder and the socket, which no cell may see.
    own_paths: Vec<PathBuf>,
    /// Why no cell can be built, if none can. Other calls still work.
    image: Result<Arc<Image>, String>,
    open_files: Option<u64>,
    surveys: Surveys,
    pool: Pool,
    spare_pipes: run::SparePipes,
    connections: Quota,
    runs: Quota,
    /// Answers that are on their way out.
    answers: Quota,
    readers: Quota,
    /// Pipes of background processes, which are kept drained.
    released: Quota,
    /// A space or an approval has changed.
    changes: Notify,
    change_count: AtomicU64,
    draining: CancellationToken,
}

impl Supervisor {
    /// The process must still have one thread.
    fn new(home: Home, socket: Option<PathBuf>, lifetime: Lifetime) -> Result<Arc<Self>> {
        let settings = Settings::load(home.policy.as_deref())?;
        let user = accounts::own_identity()?;
        let entered = if accounts::is_root() {
            Ok(())
        } else {
            accounts::enter_user_namespace(&user)
        };
        let image = entered
            .and_then(|()| Image::open())
            .map(Arc::new)
            .map_err(|error| format!("{error:#}"));
        let pool = Pool::default();
        if let (Lifetime::OneRun { isolated }, Ok(image)) = (lifetime, &image) {
            sys::share_one_heap();
            pool.spare.expect(isolated);
            pool.spare.restock(image);
        }
        let limit = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: limit.maximum,
                ..limit
            },
        )?;
        let supervisor = Self {
            store: Arc::new(Store::open(&home.state)?),
            own_paths: [&home.state]
                .into_iter()
                .chain(&socket)
                .map(std::path::absolute)
                .collect::<Result<_, _>>()?,
            platform: Platform {
                kernel: rustix::system::uname().release().to_string_lossy().into(),
                landlock_abi: pinfold_shim::usable_abi(),
                pinfold: env!("CARGO_PKG_VERSION").into(),
            },
            settings: Mutex::new(Arc::new(settings)),
            open_files: limit.current,
            surveys: Surveys::default(),
            pool,
            spare_pipes: Default::default(),
            connections: Quota::default(),
            runs: Quota::default(),
            answers: Quota::default(),
            readers: Quota::default(),
            released: Quota::default(),
            changes: Notify::new(),
            change_count: AtomicU64::new(0),
            draining: CancellationToken::new(),
            home,
            lifetime,
            image,
        };
        supervisor.record_policy(&supervisor.settings(), user.uid)?;
        Ok(Arc::new(supervisor))
    }

    fn settings(&self) -> Arc<Settings> {
        self.settings.lock().clone()
    }

    fn image(&self) -> Result<Arc<Image>> {
        self.image.clone().map_err(anyhow::Error::msg)
    }

    fn restock(&self) {
        if let (Lifetime::Daemon, Ok(image), false) =
            (self.lifetime, &self.image, self.draining.is_cancelled())
        {
            self.spare_pipes.restock();
            self.pool.spare.restock(image);
        }
    }

    fn record_policy(&self, settings: &Settings, actor: u32) -> Result<(), Error> {
        self.store.record_policy(settings.policy.digest.as_deref().unwrap_or_default(), || {
            let file = settings.file.as_ref().map(pinfold_policy::OsText::from);
            let text: Vec<String> = settings.text.lines().map(|line| pinfold_policy::Redactor::default().text(line)).collect();
            let detail = serde_json::json!({ "actor": actor, "file": file, "digest": settings.policy.digest, "text": text.join("\n") });
            Event::new(EventKind::Policy, &Subject { uid: rustix::process::getuid().as_raw(), ..Subject::default() }, &detail)
        })
    }

    /// Puts the policy file in force for later runs. If it is bad, the old one stays.
    async fn reload(&self, actor: u32) -> Result<(), Error> {
        let settings = Settings::load(self.home.policy.as_deref())
            .map_err(|error| Code::INVALID_PARAMS.because(error))?;
        self.record_policy(&settings, actor)?;
        let digest = settings.policy.digest.clone();
        let old = std::mem::replace(&mut *self.settings.lock(), Arc::new(settings));
        self.surveys.forget();
        if old.policy.digest != digest {
            self.pool.retire(None).await;
        }
        Ok(())
    }

    /// Brings a space's cells in line with what is now stored.
    async fn follow(&self, space: i64) {
        match self.store.space_by_id(space) {
            Ok(space) => self.pool.follow(&space).await,
            Err(error) if error.code == Code::NOT_FOUND => self.pool.stop(Some(space)).await,
            Err(_) => {}
        }
    }

    /// Follows a change to a space, and wakes whoever waits on it.
    async fn changed(&self, space: i64) {
        self.change_count.fetch_add(1, Ordering::Relaxed);
        self.follow(space).await;
        self.changes.notify_waiters();
    }

    /// Waits for something in the stored state, which another supervisor may change unannounced.
    async fn until<T>(&self, check: impl Fn() -> Result<Option<T>, Error>) -> Result<T, Error> {
        loop {
            let changed = self.changes.notified();
            if let Some(found) = check()? {
                return Ok(found);
            }
            _ = tokio::time::timeout(Duration::from_millis(200), changed).await;
        }
    }
}

/// Does work that may take long on a thread of its own.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Code::INTERNAL.because(error))?
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    // One thread takes every call: a run costs it microseconds, and a hop between threads costs more.
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}
