//! This reads the configuration from its files, so that a mistake costs only its own file or service.
//!
//! A file whose new text has a mistake is refused, and its last good text stays. A file that has not
//! changed can still go wrong, through a file that it names. Then only the services concerned stay as they
//! were.

use std::collections::HashMap;
use std::path::Path;

use super::document::AppFile;
use super::{Config, Document, Documents, Invalid, Overrides, Problem, Reading, Service};

/// This is a checked configuration, with what it was made from.
#[derive(Clone)]
pub struct Loaded {
    pub config: Config,
    /// These are the texts in force.
    pub documents: Documents,
    /// These say where that differs from what is on disk.
    pub errors: Vec<Problem>,
    overrides: Overrides,
}

/// This is what stays in force where the files are wrong.
struct Fallback<'a> {
    documents: HashMap<&'a Path, &'a Document>,
    services: &'a [Service],
}

impl Loaded {
    /// Reads the files, none of which may have a mistake.
    pub fn read(path: &Path, overrides: &Overrides) -> Result<Self, Invalid> {
        let loaded = Self::start(path, overrides, |_| None)?;
        if loaded.errors.is_empty() { Ok(loaded) } else { Err(Invalid(loaded.errors)) }
    }

    /// Reads the files for a gateway that is starting. The main file must be right, and `last_good` is
    /// asked for the texts that were last in force under it.
    pub fn start(
        path: &Path,
        overrides: &Overrides,
        last_good: impl FnOnce(&Config) -> Option<Documents>,
    ) -> Result<Self, Invalid> {
        let main = read_main(path, overrides)?;
        let apps = main.read_apps()?;
        // The main file is judged last, since what it names may be in the last good text of another.
        let settle = |documents: Option<&Documents>| {
            let mut fallback = Fallback::new(documents, &[]);
            fallback.documents.insert(&main.path, &main);
            Self::settle(main.clone(), apps.clone(), overrides, &fallback)
        };
        let mut loaded = settle(None)?;
        if !loaded.errors.is_empty()
            && let Some(documents) = last_good(&loaded.config)
        {
            loaded = settle(Some(&documents))?;
        }
        if loaded.errors.iter().any(|error| error.file == main.path) {
            return Err(Invalid(loaded.errors));
        }
        Ok(loaded)
    }

    /// Makes what it can of the texts that were last in force.
    pub fn restore(documents: &Documents, overrides: &Overrides) -> Result<Self, Invalid> {
        let apps = documents.apps.iter().map(|app| (app.path.clone(), Ok(app.clone()))).collect();
        Self::settle(documents.main.clone(), apps, overrides, &Fallback::new(Some(documents), &[]))
    }

    /// Reads the same files as they are now. The files of the `distrusted` problems are refused unread.
    pub fn read_again(&self, distrusted: &[Problem]) -> Self {
        let fallback = Fallback::new(Some(&self.documents), &self.config.services);
        let unless_distrusted = |path: &Path, read: Result<Document, Invalid>| {
            let problem = distrusted.iter().find(|problem| problem.file == path);
            problem.map_or(read, |problem| Err(problem.clone().into()))
        };
        let with_main = |main: Document| {
            let apps = main.read_apps()?.into_iter().map(|(path, read)| {
                let read = unless_distrusted(&path, read);
                (path, read)
            });
            Self::settle(main, apps.collect(), &self.overrides, &fallback)
        };
        let path = &self.documents.main.path;
        // A file that was there and is not now is a mistake, not a wish for no services.
        let main = if self.documents.main.is_stand_in() {
            read_main(path, &self.overrides)
        } else {
            Document::read(path)
        };
        unless_distrusted(path, main).and_then(with_main).unwrap_or_else(|Invalid(mut errors)| {
            let mut loaded =
                with_main(self.documents.main.clone()).unwrap_or_else(|_| self.clone());
            let others = loaded.errors.into_iter().filter(|error| !errors.contains(error));
            errors.extend(others.collect::<Vec<_>>());
            loaded.errors = errors;
            loaded
        })
    }

    /// Puts the fallback in the place of whatever is wrong. It fails only for a main file that is new.
    fn settle(
        main: Document,
        apps: Vec<AppFile>,
        overrides: &Overrides,
        fallback: &Fallback<'_>,
    ) -> Result<Self, Invalid> {
        let mut refused = Vec::new();
        let apps = apps.into_iter().filter_map(|(path, read)| {
            read.map_err(|Invalid(errors)| refused.extend(errors))
                .ok()
                .or_else(|| fallback.text_of(&path))
        });
        let mut documents = Documents { main, apps: apps.collect() };
        // Each round leaves fewer new files. One round is enough unless a text that comes back is in
        // another's way.
        loop {
            let Reading { mut config, errors, faulty } =
                Reading::of(&documents, overrides, |document| fallback.is_new(document))?;
            let is_refused = |document: &Document| {
                fallback.is_new(document) && errors.iter().any(|error| error.file == document.path)
            };
            if is_refused(&documents.main) {
                return Err(Invalid([refused, errors].concat()));
            }
            if !documents.apps.iter().any(is_refused) {
                let settled = config.services.into_iter().filter_map(|service| {
                    if faulty.contains(&service.id) {
                        fallback.in_place_of(service)
                    } else {
                        Some(service)
                    }
                });
                config.services = settled.collect();
                let errors = [refused, errors].concat();
                return Ok(Self { config, documents, errors, overrides: overrides.clone() });
            }
            let apps = documents.apps.into_iter().filter_map(|app| {
                if !is_refused(&app) {
                    return Some(app);
                }
                refused.extend(errors.iter().filter(|error| error.file == app.path).cloned());
                fallback.text_of(&app.path)
            });
            documents.apps = apps.collect();
        }
    }
}

impl<'a> Fallback<'a> {
    fn new(documents: Option<&'a Documents>, services: &'a [Service]) -> Self {
        let documents = documents.into_iter().flat_map(Documents::iter);
        Self {
            documents: documents.map(|document| (&*document.path, document)).collect(),
            services,
        }
    }

    fn is_new(&self, document: &Document) -> bool {
        self.documents.get(&*document.path) != Some(&document)
    }

    fn text_of(&self, path: &Path) -> Option<Document> {
        self.documents.get(path).map(|&document| document.clone())
    }

    /// The faulty service still knows which routes are its own. Its earlier port may be another's by now, which the
    /// proxy then reports.
    fn in_place_of(&self, faulty: Service) -> Option<Service> {
        let earlier = self.services.iter().find(|service| service.id == faulty.id)?;
        Some(Service { routes: faulty.routes, ..earlier.clone() })
    }
}

/// A gateway that is told where containers, workloads or pools are needs no file.
fn read_main(path: &Path, overrides: &Overrides) -> Result<Document, Invalid> {
    match Document::implied_by(path, overrides) {
        Some(stand_in) if !path.exists() => Ok(stand_in),
        _ => Document::read(path),
    }
}
