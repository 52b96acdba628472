//! This implements `rouse init`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rouse_shared::name::{NAME_RULE, is_name};

use crate::args::{Init, Language};
use crate::{Misuse, terminal};

struct Starter {
    language: Language,
    service: &'static str,
    file: &'static str,
    text: &'static str,
}

const STARTERS: [Starter; 2] = [
    Starter {
        language: Language::Python,
        service: "python",
        file: "hello.py",
        text: include_str!("../../../conf/hello.py"),
    },
    Starter {
        language: Language::Javascript,
        service: "node",
        file: "hello.mjs",
        text: include_str!("../../../conf/hello.mjs"),
    },
];

pub fn run(config: &Path, Init { language, name }: &Init) -> Result<()> {
    if !is_name(name) {
        return Err(Misuse(format!("{name:?} cannot name an application; use {NAME_RULE}")).into());
    }
    let starters = || {
        STARTERS.iter().filter(|starter| language.is_none_or(|chosen| chosen == starter.language))
    };
    let services: String = starters().map(service_table).collect();
    let mut files = vec![(
        config.to_owned(),
        format!("schema_version = 1\nname = \"{name}\"\nprofile = \"app\"\n{services}"),
    )];
    files.extend(
        starters().map(|starter| (config.with_file_name(starter.file), starter.text.into())),
    );

    if let Some((taken, _)) = files.iter().find(|(path, _)| path.symlink_metadata().is_ok()) {
        let message = format!(
            "{} already exists, so nothing was written; move it, or use another directory",
            taken.display()
        );
        return Err(Misuse(message).into());
    }
    for (path, text) in &files {
        let write = || {
            if let Some(directory) = path.parent() {
                fs::create_dir_all(directory)?;
            }
            File::create_new(path)?.write_all(text.as_bytes())
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        terminal::say(&format!("Wrote {}", path.display()));
    }
    let flag = if config == Path::new("rouse.toml") {
        String::new()
    } else {
        format!(" --config {}", config.display())
    };
    let requests: String = starters()
        .map(|starter| format!("\n  curl http://{}.{name}.localhost:8082/", starter.service))
        .collect();
    terminal::say(&format!(
        "\nStart the gateway:\n  rouse up{flag}\n\nThen, in another terminal:{requests}"
    ));
    Ok(())
}

fn service_table(Starter { service, file, .. }: &Starter) -> String {
    format!(
        "\n[services.{service}]\nsource = \"{file}\"\nhealthcheck = \"/healthz\"\n\n\
         [services.{service}.serverless]\nidle_seconds = \"30s\"\n"
    )
}
