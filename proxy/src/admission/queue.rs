//! These are held requests, first in, first out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::oneshot;

use super::sync::{AtomicU32, AtomicU64, Mutex};

/// A ticket is a request's turn, which the request keeps if it has to wait a second time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// A key chooses a request's instance, where there is affinity.
pub type AffinityKey = Option<Arc<[u8]>>;

/// Each waiter is handed one `T`. The queue's depth is bounded by admission, not here.
pub struct Queue<T> {
    waiters: Mutex<BTreeMap<Ticket, (AffinityKey, oneshot::Sender<T>)>>,
    /// This is the map's length, for the warm path to read without the lock.
    length: AtomicU32,
    tickets: AtomicU64,
}

/// A place in the queue is given up on drop.
pub struct Place<'a, T> {
    queue: &'a Queue<T>,
    ticket: Ticket,
    pub answer: oneshot::Receiver<T>,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { waiters: Mutex::default(), length: AtomicU32::new(0), tickets: AtomicU64::new(0) }
    }

    pub fn len(&self) -> u32 {
        self.length.load(SeqCst)
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(self.tickets.fetch_add(1, SeqCst))
    }

    /// The caller must [`Self::serve`] afterwards. Whoever frees something looks at the length
    /// afterwards, so one of the two always sees the other.
    pub fn join(&self, ticket: Ticket, key: AffinityKey) -> Place<'_, T> {
        let (sender, answer) = oneshot::channel();
        let mut waiters = self.waiters.lock();
        waiters.insert(ticket, (key, sender));
        self.length.fetch_add(1, SeqCst);
        Place { queue: self, ticket, answer }
    }

    /// Answers waiters in order for as long as `next` has something to give.
    pub fn serve(&self, mut next: impl FnMut(Option<&[u8]>) -> Option<T>) {
        let mut answers = Vec::new();
        let mut waiters = self.waiters.lock();
        while let Some(first) = waiters.first_entry()
            && let Some(answer) = next(first.get().0.as_deref())
        {
            answers.push((first.remove().1, answer));
            self.length.fetch_sub(1, SeqCst);
        }
        // An answer for a waiter that has just left is dropped, which may serve the queue again.
        drop(waiters);
        for (waiter, answer) in answers {
            let _ = waiter.send(answer);
        }
    }
}

impl<T> Drop for Place<'_, T> {
    fn drop(&mut self) {
        let mut waiters = self.queue.waiters.lock();
        if waiters.remove(&self.ticket).is_some() {
            self.queue.length.fetch_sub(1, SeqCst);
        }
    }
}
