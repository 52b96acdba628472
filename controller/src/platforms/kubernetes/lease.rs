//! A Lease gives each installation one owner.
//!
//! No two clocks are compared. The owner stops writing [`TERM`] after it began its last renewal.
//! Another takes over only when it has seen the Lease unchanged for [`DURATION`], which is longer.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{DynamicObject, PostParams};
use rouse_shared::state_dir::StateDir;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::InstallationInfo;
use super::api::{ApiError, Kind, MANAGER, Scope};
use crate::platform::Owner;
use crate::warnings::Warnings;

// The figures that Kubernetes' own controllers use.
const DURATION: Duration = Duration::from_secs(15);
const TERM: Duration = Duration::from_secs(10);
const RENEWAL_PERIOD: Duration = Duration::from_secs(2);

const RETRY_PERIOD: Duration = Duration::from_millis(500);
/// A gateway that could take over looks this often, which bounds how long wakes wait for a new
/// owner.
const STANDBY_PERIOD: Duration = Duration::from_millis(250);
/// This annotation says where the other gateways reach the holder.
const ADDRESS: &str = "rouse/peer-address";
/// `rouse restore` sets this annotation. The owner then goes on serving, but takes nothing over and lets nothing sleep.
pub const RESTORED: &str = "rouse/restored";
const CALL_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub struct LeaseTerm {
    /// Writes are allowed before this time.
    pub until: Instant,
    /// This counts how often the term has run out and been renewed after all. Watches may have died
    /// unnoticed then.
    pub lapses: u32,
    /// The Lease has the annotation [`RESTORED`].
    pub is_restored: bool,
}

impl LeaseTerm {
    pub fn until(until: Instant) -> Self {
        Self { until, lapses: 0, is_restored: false }
    }
}

pub struct Lease {
    client: kube::Client,
    namespace: String,
    name: String,
    identity: String,
    term: watch::Sender<LeaseTerm>,
    /// This is the Lease as this controller last wrote it.
    written: Option<DynamicObject>,
    /// This is the version that another holder was last seen at, and since when.
    watched: Option<(Option<String>, Instant)>,
    /// This says where this gateway is reached, if it is one of several, and whom it tells of the
    /// holder.
    peer: Option<(SocketAddr, watch::Sender<Owner>)>,
    warnings: Warnings,
}

enum AcquireError {
    ApiError(ApiError),
    Taken(String),
}

impl Lease {
    /// A caller that gives the state directory must hold its lock.
    pub(super) fn new(
        client: kube::Client,
        install: &InstallationInfo,
        state_dir: Option<&StateDir>,
        warnings: Warnings,
    ) -> Self {
        Self::named(
            client,
            install.namespace.clone(),
            install.installation.clone(),
            identity(state_dir),
            warnings,
        )
    }

    /// Returns a Lease in the credentials' namespace, for the copies of a program that have the
    /// same `work`.
    pub fn among_copies(
        client: kube::Client,
        program: &str,
        work: &str,
        warnings: Warnings,
    ) -> Self {
        let name = format!("{program}-{:.8}", format!("{:x}", Sha256::digest(work)));
        Self::named(
            client.clone(),
            client.default_namespace().into(),
            name,
            identity(None),
            warnings,
        )
    }

    fn named(
        client: kube::Client,
        namespace: String,
        name: String,
        identity: String,
        warnings: Warnings,
    ) -> Self {
        let term = watch::Sender::new(LeaseTerm::until(Instant::now()));
        Self {
            client,
            namespace,
            name,
            identity,
            term,
            written: None,
            watched: None,
            peer: None,
            warnings,
        }
    }

    pub(super) fn among_gateways(&mut self, address: SocketAddr, owner: watch::Sender<Owner>) {
        self.peer = Some((address, owner));
    }

    pub async fn check_access(&self) -> Result<(), ApiError> {
        match self.read().await {
            Err(AcquireError::ApiError(api_error)) => Err(api_error),
            _ => Ok(()),
        }
    }

    pub fn term(&self) -> watch::Receiver<LeaseTerm> {
        self.term.subscribe()
    }

    pub async fn acquire(&mut self) {
        while let Err(failure) = self.claim().await {
            let (warning, pause) = match failure {
                AcquireError::ApiError(ApiError { code: 409, .. }) if self.peer.is_some() => {
                    (None, STANDBY_PERIOD / 10)
                }
                AcquireError::ApiError(api_error) => {
                    (Some(api_error.message.clone()), api_error.pause(1).max(RETRY_PERIOD))
                }
                AcquireError::Taken(_) if self.follows_another() => (None, STANDBY_PERIOD),
                AcquireError::Taken(why) => {
                    (Some(format!("{why}; this one waits to take over")), RETRY_PERIOD)
                }
            };
            self.warnings.set(None, "lease", warning);
            sleep(pause).await;
        }
        self.follow(None);
        self.watched = None;
        self.warnings.set(None, "lease", None);
        info!(
            lease = self.name,
            namespace = self.namespace,
            identity = self.identity,
            "this one is the owner"
        );
    }

    /// Keeps renewing the Lease, and returns the cause once someone else has had it. An outage
    /// alone does not end this.
    pub async fn keep(&mut self) -> String {
        let mut pause = RENEWAL_PERIOD;
        loop {
            sleep(pause).await;
            let api_error = match self.renew().await {
                Ok(()) => None,
                Err(AcquireError::ApiError(api_error)) => Some(api_error),
                Err(AcquireError::Taken(why)) => {
                    self.end_term();
                    return why;
                }
            };
            pause = api_error
                .as_ref()
                .map_or(RENEWAL_PERIOD, |api_error| api_error.pause(1).max(RETRY_PERIOD));
            self.warnings.set(None, "lease", api_error.map(|api_error| api_error.message));
        }
    }

    /// Gives the Lease up, so that the next owner need not wait.
    pub async fn release(&mut self) {
        self.end_term();
        if let Ok(Some(mut lease)) = self.read().await
            && holder(&lease) == self.identity
        {
            lease.data["spec"]["holderIdentity"] = "".into();
            let _ = self.save(&lease).await;
        }
    }

    async fn claim(&mut self) -> Result<(), AcquireError> {
        let found = self.read().await?;
        // One that was deleted under its holder is waited out like any other.
        let is_free = match &found {
            Some(lease) => ["", &self.identity].contains(&holder(lease)),
            None => self.watched.is_none(),
        };
        if !is_free {
            let version = found.as_ref().and_then(|lease| lease.metadata.resource_version.clone());
            let known = self.watched.take().filter(|(known, _)| *known == version);
            let (_, since) = self.watched.insert(known.unwrap_or((version, Instant::now())));
            if since.elapsed() < DURATION {
                if let Some(lease) = &found {
                    self.follow(
                        lease.annotations().get(ADDRESS).and_then(|address| address.parse().ok()),
                    );
                }
                return Err(self.taken(found.as_ref()));
            }
        }
        let mut lease = found.unwrap_or_else(|| self.blank());
        lease.annotations_mut().remove(ADDRESS);
        if let Some((address, _)) = &self.peer {
            lease.annotations_mut().insert(ADDRESS.into(), address.to_string());
        }
        let transitions =
            lease.data["spec"]["leaseTransitions"].as_i64().map_or(0, |count| count + 1);
        lease.data["spec"] = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": DURATION.as_secs(),
            "leaseTransitions": transitions,
            "acquireTime": now(),
        });
        self.write_renewal(lease).await
    }

    async fn renew(&mut self) -> Result<(), AcquireError> {
        let Some(written) = self.written.clone() else { return self.claim().await };
        match self.write_renewal(written).await {
            Err(AcquireError::ApiError(ApiError { code: 404 | 409, .. })) => {}
            outcome => return outcome,
        }
        // An earlier renewal may have arrived although its answer did not.
        match self.read().await? {
            Some(lease) if holder(&lease) == self.identity => self.write_renewal(lease).await,
            None if Instant::now() < self.term.borrow().until => self.claim().await,
            other => Err(self.taken(other.as_ref())),
        }
    }

    /// Writes the renewal, which succeeds only if nobody has changed the Lease since `lease` was
    /// read.
    async fn write_renewal(&mut self, mut lease: DynamicObject) -> Result<(), AcquireError> {
        let began = Instant::now();
        lease.data["spec"]["renewTime"] = now().into();
        let is_restored = lease.annotations().contains_key(RESTORED);
        let is_renewal = self.written.replace(self.save(&lease).await?).is_some();
        self.term.send_modify(|term| {
            term.lapses += u32::from(is_renewal && term.until <= Instant::now());
            term.until = began + TERM;
            term.is_restored = is_restored;
        });
        Ok(())
    }

    async fn read(&self) -> Result<Option<DynamicObject>, AcquireError> {
        let scope = Scope::of(Kind::Lease, &self.namespace);
        let deadline = Instant::now() + CALL_TIMEOUT;
        scope
            .call("get", deadline, scope.objects(&self.client).get_opt(&self.name))
            .await
            .map_err(AcquireError::ApiError)
    }

    async fn save(&self, lease: &DynamicObject) -> Result<DynamicObject, AcquireError> {
        let scope = Scope::of(Kind::Lease, &self.namespace);
        let deadline = Instant::now() + CALL_TIMEOUT;
        let leases = scope.objects(&self.client);
        let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
        let saved = match lease.metadata.resource_version {
            Some(_) => {
                scope.call("update", deadline, leases.replace(&self.name, &params, lease)).await
            }
            None => scope.call("create", deadline, leases.create(&params, lease)).await,
        };
        saved.map_err(AcquireError::ApiError)
    }

    fn blank(&self) -> DynamicObject {
        DynamicObject::new(&self.name, &Kind::Lease.resource()).data(json!({}))
    }

    fn taken(&self, lease: Option<&DynamicObject>) -> AcquireError {
        let Self { namespace, name, .. } = self;
        AcquireError::Taken(match lease.map(holder) {
            Some("") | None => format!("another Rouse may have had the Lease {namespace}/{name}"),
            Some(holder) => format!("another Rouse, {holder}, holds the Lease {namespace}/{name}"),
        })
    }

    fn follow(&self, holder: Option<SocketAddr>) {
        let found = holder.map_or(Owner::Unknown, Owner::Other);
        let Some((_, sender)) = &self.peer else { return };
        let has_changed = sender.send_if_modified(|known| std::mem::replace(known, found) != found);
        if has_changed && let Some(owner) = holder {
            info!(%owner, "another gateway is the owner; relaying to it");
        }
    }

    fn follows_another(&self) -> bool {
        self.peer.as_ref().is_some_and(|(_, owner)| matches!(*owner.borrow(), Owner::Other(_)))
    }

    fn end_term(&self) {
        self.term.send_modify(|term| term.until = Instant::now());
    }
}

fn holder(lease: &DynamicObject) -> &str {
    lease.data["spec"]["holderIdentity"].as_str().unwrap_or_default()
}

fn now() -> String {
    format!("{:.6}", Timestamp::now())
}

/// Returns a name that is the same for every controller of this state directory. The directory's
/// lock proves that the previous one is dead, so a restarted controller takes its Lease back
/// without waiting.
fn identity(state_dir: Option<&StateDir>) -> String {
    let kernel = |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok();
    let place = state_dir
        .and_then(|directory| directory.path().metadata().ok())
        .map(|metadata| (metadata.dev(), metadata.ino(), metadata.created().ok()));
    let mark = match kernel("random/boot_id").zip(place) {
        Some(known) => format!("{:x}", Sha256::digest(format!("{known:?}"))),
        None => format!("{:016x}", fastrand::u64(..)),
    };
    format!("{}_{mark:.12}", kernel("hostname").unwrap_or_default().trim())
}
