//! This notices that a file of the configuration has been saved.
//!
//! Directories are watched rather than files, because editors and deployment tools save by
//! renaming a new file over the old one, or by switching a symbolic link.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use glob::Pattern;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Loaded;

/// The files must be left alone this long before they are read.
const QUIET: Duration = Duration::from_millis(150);
/// The wait is this long while a file has been written to and not yet closed.
const QUIET_WHILE_OPEN: Duration = Duration::from_secs(10);
/// Where the kernel will not watch, the files are read this often instead.
const POLL: Duration = Duration::from_secs(2);

pub struct Watcher {
    kernel: Option<RecommendedWatcher>,
    interest: Arc<ArcSwap<Interest>>,
    /// This changes with every event, and holds the files that are being written.
    open_files: watch::Receiver<HashSet<PathBuf>>,
}

/// These are the paths whose change could change the configuration.
#[derive(Default)]
struct Interest {
    paths: HashSet<PathBuf>,
    patterns: Vec<Pattern>,
}

impl Watcher {
    pub fn new() -> Self {
        let interest: Arc<ArcSwap<Interest>> = Arc::default();
        let (events, open_files) = watch::channel(HashSet::new());
        let wanted = interest.clone();
        let kernel = notify::recommended_watcher(move |event: notify::Result<Event>| {
            if let Ok(event) = event {
                events.send_if_modified(|open_files| wanted.load().record(&event, open_files));
            }
        });
        Self { kernel: kernel.inspect_err(fall_back).ok(), interest, open_files }
    }

    pub fn follow(&mut self, loaded: &Loaded) {
        let (interest, directories) = Interest::of(loaded);
        self.interest.store(Arc::new(interest));
        let Some(kernel) = &mut self.kernel else { return };
        let mut existing = directories.iter().filter(|directory| directory.is_dir());
        if let Err(error) =
            existing.try_for_each(|directory| kernel.watch(directory, RecursiveMode::NonRecursive))
        {
            fall_back(&error);
            self.kernel = None;
        }
    }

    /// Returns when a file has changed, or else after `at_most`.
    pub async fn changed(&mut self, at_most: Option<Duration>) {
        if self.kernel.is_none() {
            return sleep(POLL).await;
        }
        match timeout(at_most.unwrap_or(Duration::MAX), self.open_files.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return sleep(POLL).await,
            Err(_) => return,
        }
        loop {
            let quiet = if self.open_files.borrow_and_update().is_empty() {
                QUIET
            } else {
                QUIET_WHILE_OPEN
            };
            if !matches!(timeout(quiet, self.open_files.changed()).await, Ok(Ok(()))) {
                return;
            }
        }
    }
}

fn fall_back(error: &notify::Error) {
    warn!(%error, "cannot watch the configuration's files; reading them every 2 s instead");
}

impl Interest {
    /// Returns the paths of interest, and the directories in which they appear.
    fn of(loaded: &Loaded) -> (Self, HashSet<PathBuf>) {
        let mut interest = Self::default();
        let mut directories = HashSet::new();
        for file in loaded
            .documents
            .iter()
            .map(|document| &document.path)
            .chain(&loaded.config.dependencies)
        {
            for path in [Some(file.clone()), file.canonicalize().ok()].into_iter().flatten() {
                // Kubernetes updates a mounted ConfigMap by switching this link.
                interest.paths.insert(path.with_file_name("..data"));
                interest.paths.extend(path.ancestors().map(PathBuf::from));
                directories.extend(
                    path.ancestors().skip(1).find(|ancestor| ancestor.is_dir()).map(PathBuf::from),
                );
            }
        }
        // Each level of a pattern counts, since its directories may not exist yet.
        let home = loaded.documents.main.directory();
        for pattern in loaded.documents.main.app_patterns() {
            for level in pattern.ancestors().map(Path::to_string_lossy) {
                let found: Vec<PathBuf> =
                    glob::glob(&level).into_iter().flatten().flatten().collect();
                if found.iter().any(|path| home.starts_with(path)) {
                    directories.extend(found);
                    break;
                }
                interest.patterns.extend(Pattern::new(&level));
                directories.extend(found);
            }
        }
        // The kernel has one watch per directory, whose events carry only one of its spellings.
        for directory in &directories {
            let Ok(real) = directory.canonicalize() else { continue };
            let respelled: Vec<PathBuf> = (interest.paths.iter())
                .filter(|path| real != *directory && path.parent() == Some(&real))
                .filter_map(|path| Some(directory.join(path.file_name()?)))
                .collect();
            interest.paths.extend(respelled);
        }
        (interest, directories)
    }

    /// Records an event, and says whether it matters.
    fn record(&self, event: &Event, open_files: &mut HashSet<PathBuf>) -> bool {
        let options = glob::MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            case_sensitive: true,
        };
        let is_wanted = |path: &&PathBuf| {
            self.paths.contains(*path)
                || self.patterns.iter().any(|pattern| pattern.matches_path_with(path, options))
        };
        let mut matters = event.need_rescan();
        for path in event.paths.iter().filter(is_wanted) {
            match event.kind {
                EventKind::Modify(ModifyKind::Data(_)) => {
                    open_files.insert(path.clone());
                }
                EventKind::Modify(ModifyKind::Metadata(_)) => {}
                EventKind::Access(kind) if kind != AccessKind::Close(AccessMode::Write) => continue,
                _ => {
                    open_files.remove(path);
                }
            }
            matters = true;
        }
        matters
    }
}
