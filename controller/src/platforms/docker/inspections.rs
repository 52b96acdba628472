//! Discovery's inspections run here, side by side.
//!
//! The engine does not answer about a container while it starts that or cleans up after it. On a busy machine that takes
//! many seconds, and for a container that is stuck it lasts until the engine is restarted. So none waits for another.

use std::collections::HashSet;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::container::Container;
use super::engine::{Engine, EngineError};

/// The engine is asked about this many containers at once, not counting those that have been unanswered for a turn.
const AT_ONCE: usize = 8;
const TURN: Duration = Duration::from_millis(250);

pub struct Inspections {
    engine: Engine,
    turns: Arc<Semaphore>,
    tasks: JoinSet<Answer>,
    under_way: HashSet<String>,
    /// These have been asked for again, and the answer that is under way may be from before the change.
    to_repeat: HashSet<String>,
}

pub struct Answer {
    pub id: String,
    pub found: Result<Option<Container>, EngineError>,
}

impl Inspections {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine,
            turns: Arc::new(Semaphore::new(AT_ONCE)),
            tasks: JoinSet::new(),
            under_way: HashSet::new(),
            to_repeat: HashSet::new(),
        }
    }

    /// A container has one inspection at a time, so that its answers come in order.
    pub fn request(&mut self, id: String) {
        if self.under_way.insert(id.clone()) {
            let (engine, turns) = (self.engine.clone(), self.turns.clone());
            self.tasks
                .spawn(async move { Answer { found: inspect(&engine, &turns, &id).await, id } });
        } else {
            self.to_repeat.insert(id);
        }
    }

    pub fn is_under_way(&self, id: &str) -> bool {
        self.under_way.contains(id)
    }

    /// Waits for an answer. None is lost if the wait is given up.
    pub async fn next(&mut self) -> Answer {
        let Some(Ok(answer)) = self.tasks.join_next().await else { return pending().await };
        self.under_way.remove(&answer.id);
        if let Some(id) = self.to_repeat.take(&answer.id) {
            self.request(id);
        }
        answer
    }
}

async fn inspect(
    engine: &Engine,
    turns: &Semaphore,
    id: &str,
) -> Result<Option<Container>, EngineError> {
    let turn = turns.acquire().await;
    let mut answer = pin!(engine.inspect(id));
    if let Ok(found) = timeout(TURN, &mut answer).await {
        return found;
    }
    drop(turn);
    answer.await
}
