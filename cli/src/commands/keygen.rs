//! This implements `rouse keygen`.

use std::fs::OpenOptions;
use std::io::Write;

use anyhow::{Context, Result};
use rouse_controller::SigningKey;

use crate::args::Keygen;
use crate::{Misuse, terminal};

pub fn run(Keygen { private, public }: &Keygen) -> Result<()> {
    if let Some(taken) = [private, public].into_iter().find(|path| path.exists()) {
        return Err(Misuse(format!(
            "{} exists, and a key is never overwritten; move it, or name another file",
            taken.display()
        ))
        .into());
    }
    let key = SigningKey::generate();
    key.save(private).with_context(|| format!("cannot write {}", private.display()))?;
    let written = OpenOptions::new()
        .write(true)
        .create_new(true)
        .open(public)
        .and_then(|mut file| file.write_all(key.public_pem().as_bytes()));
    if written.is_err() {
        let _ = std::fs::remove_file(private);
    }
    written.with_context(|| format!("cannot write {}", public.display()))?;
    terminal::say(&format!(
        "Wrote {}, for paseto_private_key_file in [pools], and {}, by which a pool's programs check their tokens.",
        private.display(),
        public.display()
    ));
    Ok(())
}
