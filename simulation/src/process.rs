//! This simulates processes, as sets of tasks that can be paused and killed together.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::Notify;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone, Default)]
pub struct Process(Arc<Shared>);

#[derive(Default)]
struct Shared {
    new_tasks: Mutex<Vec<Task>>,
    /// Pauses may overlap, and the process runs again when the last has ended.
    pauses: Mutex<u32>,
    is_dead: AtomicBool,
    waker: AtomicWaker,
}

struct TaskWaker {
    is_woken: AtomicBool,
    process: Process,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Relaxed);
        self.process.0.waker.wake();
    }
}

impl Process {
    pub fn start() -> Self {
        Self::start_with(async {})
    }

    /// This first task need not be `Send`.
    pub fn start_with(first: impl Future<Output = ()> + 'static) -> Self {
        let process = Self::default();
        tokio::task::spawn_local(process.clone().run(Box::pin(first)));
        process
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if self.is_alive() {
            self.0.new_tasks.lock().push(Box::pin(task));
            self.0.waker.wake();
        }
    }

    pub fn is_alive(&self) -> bool {
        !self.0.is_dead.load(Relaxed)
    }

    pub fn kill(&self) {
        self.0.is_dead.store(true, Relaxed);
        self.0.waker.wake();
    }

    pub async fn pause(&self, length: Duration) {
        *self.0.pauses.lock() += 1;
        tokio::time::sleep(length).await;
        *self.0.pauses.lock() -= 1;
        self.0.waker.wake();
    }

    /// Tasks run in the order in which they were made, not that in which they were woken, since Tokio's
    /// `watch` wakes its waiters in an order that no seed of ours can fix.
    async fn run(self, first: Pin<Box<dyn Future<Output = ()>>>) {
        let new_waker = || Arc::new(TaskWaker { is_woken: true.into(), process: self.clone() });
        let mut tasks = vec![(new_waker(), first)];
        std::future::poll_fn(|context| {
            self.0.waker.register(context.waker());
            let new_tasks = std::mem::take(&mut *self.0.new_tasks.lock());
            tasks.extend(new_tasks.into_iter().map(|task| (new_waker(), task as _)));
            if self.is_alive() && *self.0.pauses.lock() == 0 {
                tasks.retain_mut(|(waker, task)| {
                    if !waker.is_woken.swap(false, Relaxed) {
                        return true;
                    }
                    task.as_mut()
                        .poll(&mut Context::from_waker(&Waker::from(waker.clone())))
                        .is_pending()
                });
            }
            if self.is_alive() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }
}

/// This is a value that tasks can wait on. Unlike Tokio's `watch`, it wakes them in order.
#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Notify::new() }
    }

    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.value.lock())
    }

    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.lock());
        self.changed.notify_waiters();
        result
    }

    pub async fn until(&self, holds: impl Fn(&T) -> bool) {
        loop {
            let changed = self.changed.notified();
            if self.read(&holds) {
                return;
            }
            changed.await;
        }
    }
}

/// Waits for a time that the seed chooses, of up to so many milliseconds.
pub async fn delay(most_millis: u64) {
    match fastrand::u64(0..=most_millis) {
        0 => {}
        millis => tokio::time::sleep(Duration::from_millis(millis)).await,
    }
}
