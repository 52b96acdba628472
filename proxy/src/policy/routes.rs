//! This decides which service answers a request, and what its route changes in it.

use std::sync::Arc;

use arc_swap::ArcSwap;
use compact_str::CompactString;
use parking_lot::Mutex;
use rouse_shared::config::Affinity;
use rouse_shared::host;
use rouse_shared::link::RouteList;
use rouse_shared::name::ServiceId;
use rouse_shared::route::{Draw, Found, RouteEditor, RouteTable, Rule, Split};

use super::forwarding::{self, FORWARDED_PREFIX};
use super::{Gateway, Peer, Refusal};
use crate::admission::Service;
use crate::message::{Malformed, RequestHead};

#[derive(Default)]
pub struct Routes {
    in_force: ArcSwap<RouteTable<Arc<Service>>>,
    editor: Mutex<RouteEditor<Arc<Service>>>,
}

/// This is what a route does to a request besides choosing its service.
#[derive(Default)]
pub struct RouteEffects {
    /// The client sent this path, and the service gets another.
    pub sent_path: Option<Vec<u8>>,
    stripped_prefix: Option<CompactString>,
    /// The response has this value in a `Set-Cookie` header.
    pub set_cookie: Option<String>,
}

impl RouteEffects {
    /// This comes after the other header rules, which could take the header away again.
    pub fn announce_prefix(&self, request: &mut RequestHead) {
        if let Some(prefix) = &self.stripped_prefix {
            forwarding::set_prefix(&mut request.fields, prefix);
        }
    }

    /// Makes the request fit to be routed again.
    pub fn undo(self, request: &mut RequestHead) {
        if let Some(path) = self.sent_path {
            request.replace_path(path);
        }
        if self.stripped_prefix.is_some() {
            request.fields.remove(&[FORWARDED_PREFIX]);
        }
    }
}

impl Routes {
    /// The change takes effect with the next [`Self::commit`].
    pub fn change(&self, service: &Arc<Service>, old: &RouteList, new: &RouteList) {
        self.editor.lock().change(&service.id, service, old.iter(), new.iter());
    }

    /// Only the link calls this, so no change can overtake another.
    pub fn commit(&self) {
        if let Some(table) = self.editor.lock().commit() {
            self.in_force.store(Arc::new(table));
        }
    }
}

impl Gateway {
    /// Returns the request's service, and gives the request the path that this is to get.
    pub(super) fn route(
        &self,
        request: &mut RequestHead,
        peer: &Peer,
        effects: &mut RouteEffects,
    ) -> Result<Arc<Service>, Refusal> {
        let host =
            host::of_authority(request.authority()).ok_or(Refusal::Malformed(Malformed::Host))?;
        // Read first: once it is set, the table is known to be whole.
        let missing = if self.is_synced() { Refusal::UnknownHost } else { Refusal::NoSnapshot };
        let table = self.routes.in_force.load();
        let found = table.find(&host, &*request).or(Err(Refusal::Malformed(Malformed::Path)))?;
        let Found { rule, path } = found.ok_or(missing)?;
        let service = match &rule.split {
            Some(split) => self.choose_side(rule, split, request, peer, effects).ok_or(missing)?,
            None => rule.service.clone(),
        };
        effects.stripped_prefix.clone_from(&rule.stripped_prefix);
        if let Some(path) = path {
            effects.sent_path = Some(request.replace_path(path));
        }
        Ok(service)
    }

    fn choose_side(
        &self,
        rule: &Rule<Arc<Service>>,
        split: &Split,
        request: &RequestHead,
        peer: &Peer,
        effects: &mut RouteEffects,
    ) -> Option<Arc<Service>> {
        let issued;
        let draw = match (split.client_of(request), &split.affinity) {
            (Some(key), _) => Draw::Client(key),
            (None, Some(Affinity::Cookie(name))) if split.set_cookie => {
                issued = format!("{:032x}", fastrand::u128(..));
                let secure =
                    if forwarding::is_secure(&request.fields, peer) { "; Secure" } else { "" };
                effects.set_cookie =
                    Some(format!("{name}={issued}; Path=/; HttpOnly; SameSite=Lax{secure}"));
                Draw::Client(issued.as_bytes())
            }
            _ => rule.next_turn(),
        };
        // Nearly always every side exists, and then only the chosen one need be looked up.
        let exists = |id: &ServiceId| self.service(id).is_some_and(|side| !side.is_removed());
        let side = self.service(split.choose(draw, |_| true)?).filter(|side| !side.is_removed());
        side.or_else(|| self.service(split.choose(draw, exists)?))
    }
}
