//! Uploads saved models to a hub repository. Once the run has started, a failure only warns.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::artifact::Manifest;
use crate::console::{print_line, print_warning};
use crate::formats::source::HubName;

#[derive(Clone, Debug)]
pub struct PushSettings {
    /// `owner/name`.
    pub repository: String,
    /// The minimum time between two uploads, but for the last.
    pub interval: Duration,
    pub allows_public: bool,
}

pub struct Pusher<'a> {
    settings: &'a PushSettings,
    name: HubName<'a>,
    last_attempt: Option<Instant>,
}

impl<'a> Pusher<'a> {
    /// Creates the repository, and rejects a public one.
    pub fn open(settings: &'a PushSettings) -> Result<Self> {
        ensure!(cfg!(feature = "hub"), "--push needs the hub client; rebuild with --features hub");
        let repository = &settings.repository;
        let name = HubName::parse(repository).filter(|_| !repository.contains('@'));
        let name = name.with_context(|| format!("--push is {repository}; expected owner/name"))?;
        let pusher = Self { settings, name, last_attempt: None };
        match pusher.name.create_repository() {
            Ok(is_private) => pusher.check_visibility(is_private)?,
            Err(error) => print_warning(format_args!("cannot create {repository} on the hub: {error:#}")),
        }
        Ok(pusher)
    }

    fn check_visibility(&self, is_private: bool) -> Result<()> {
        let PushSettings { repository, allows_public, .. } = self.settings;
        ensure!(is_private || *allows_public, "{repository} is public; pass --push-public, or another --push");
        Ok(())
    }

    pub fn is_due(&self) -> bool {
        self.last_attempt.is_none_or(|time| time.elapsed() >= self.settings.interval)
    }

    /// Uploads the files that retort wrote to `directory`, and no others.
    pub fn push_model(&mut self, directory: &Path) {
        let upload = || {
            // The check at the start may have failed, and the visibility may have changed since.
            self.check_visibility(self.name.create_repository()?)?;
            let Manifest { files, step, .. } = Manifest::read(directory)?;
            self.name.upload_files(directory, files.into_keys().collect(), &format!("Upload the model of step {step}"))
        };
        let (path, repository) = (directory.display(), &self.settings.repository);
        match upload() {
            Ok(()) => print_line(format_args!("pushed {path} to {repository}")),
            Err(error) => print_warning(format_args!("cannot push to {repository}: {error:#}; the model is in {path}")),
        }
        self.last_attempt = Some(Instant::now());
    }
}
