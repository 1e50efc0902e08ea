//! Downloads models into the standard Hugging Face cache, and uploads them.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::repository::CommitOperation;
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use super::source::{
    AUXILIARY_FILE_NAMES, CONFIG_NAME, ENCODER_CONFIG_NAME, HubName, LAYA_CONFIG_NAME, QUESTIONS_NAME, RepositoryInfo,
    RequiredFiles, TOKENIZER_DIRECTORY_NAME, TOKENIZER_NAME,
};
use super::tensors::{INDEX_SUFFIX, SAFETENSORS_NAME, WEIGHT_FILE_NAMES, read_shard_names};

impl HubName<'_> {
    /// Returns the snapshot directory, after downloading the required files that it lacks.
    pub(super) fn download(&self, required_files: RequiredFiles) -> Result<PathBuf> {
        let Self { owner, name, revision } = *self;
        let _lock = self.lock_repository();
        let download = || {
            let repository = HFClientSync::new()?.model(owner, name);
            Snapshot { repository, revision: revision.to_owned(), is_offline: is_offline() }
                .download_files(required_files)
        };
        download().with_context(|| format!("{owner}/{name} is not a local path, and cannot be fetched from the hub"))
    }

    /// Makes processes download one after another, so that all but the first find the files cached. The client's own
    /// lock fails after ten seconds. A cache that cannot be locked is still usable.
    fn lock_repository(&self) -> std::io::Result<File> {
        let directory = hf_hub::resolve_cache_dir().join(format!(".locks/models--{}--{}", self.owner, self.name));
        std::fs::create_dir_all(&directory)?;
        let file = File::create(directory.join("retort.lock"))?;
        file.lock().map(|()| file)
    }

    /// Creates the repository as a private one unless it exists.
    pub fn create_repository(&self) -> Result<RepositoryInfo> {
        ensure!(!is_offline(), "HF_HUB_OFFLINE is set");
        let create = || {
            let (client, id) = (HFClientSync::new()?, format!("{}/{}", self.owner, self.name));
            let request = client.create_repository().repo_id(&id).repo_type(RepoTypeModel).private(true).exist_ok(true);
            let read_info = || client.model(self.owner, self.name).info().send();
            match request.send() {
                // A token that is limited to one existing repository may write to it, but may not create any.
                Err(error @ HFError::Forbidden { .. }) => read_info().map_err(|_| error),
                created => created.and_then(|_| read_info()),
            }
        };
        let info = create().map_err(describe_write_error)?;
        let file_names = info.siblings.into_iter().flatten().map(|file| file.rfilename).collect();
        Ok(RepositoryInfo { is_private: info.private == Some(true), file_names, tags: info.tags.unwrap_or_default() })
    }

    /// Uploads the files `names` of `directory` as one commit. Those that the hub stores as large files go through Xet.
    pub fn upload_files(&self, directory: &Path, names: Vec<String>, message: &str) -> Result<()> {
        let repository = HFClientSync::new().map_err(describe_write_error)?.model(self.owner, self.name);
        let operations = names.iter().map(|name| CommitOperation::add_file(name, directory.join(name)));
        let request = repository.create_commit().operations(operations.collect()).commit_message(message);
        request.send().map(drop).map_err(describe_write_error)
    }
}

fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

fn describe_write_error(error: HFError) -> anyhow::Error {
    let remedy = match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => "; check that HF_TOKEN has write access",
        _ => "",
    };
    anyhow!("{}{remedy}", redact_tokens(&error.to_string()))
}

/// A server's message may repeat the token. One that the client read from its token file is recognized by its prefix.
fn redact_tokens(message: &str) -> String {
    let token = std::env::var("HF_TOKEN").unwrap_or_default();
    let is_secret = |word: &str| word.contains("hf_") || (!token.trim().is_empty() && word.contains(token.trim()));
    let words = message.split_whitespace().map(|word| if is_secret(word) { "[redacted]" } else { word });
    words.collect::<Vec<_>>().join(" ")
}

struct Snapshot {
    repository: HFRepositorySync<RepoTypeModel>,
    revision: String,
    is_offline: bool,
}

impl Snapshot {
    fn download_files(mut self, required_files: RequiredFiles) -> Result<PathBuf> {
        let (first_name, has_weights) = match required_files {
            RequiredFiles::Tokenizer | RequiredFiles::Config => (TOKENIZER_NAME, false),
            RequiredFiles::Model => (CONFIG_NAME, true),
            RequiredFiles::DecisionModel { variant, has_weights } => {
                if let Some(directory) = self.download_laya_files(variant, has_weights)? {
                    return Ok(directory);
                }
                (CONFIG_NAME, has_weights)
            }
        };
        let directory = self.pin_revision(&self.download_required(first_name)?, first_name)?;
        for name in AUXILIARY_FILE_NAMES {
            self.download_optional(name)?;
        }
        if matches!(required_files, RequiredFiles::Config) {
            self.download_optional(CONFIG_NAME)?;
        }
        if has_weights {
            self.download_weights()?;
        }
        Ok(directory)
    }

    /// Returns the snapshot directory of the file `name`, which was downloaded to `path`.
    fn pin_revision(&mut self, path: &Path, name: &str) -> Result<PathBuf> {
        let directory = path.ancestors().nth(name.split('/').count()).context("the cache path has no parent")?;
        // The directory is named after the commit. Pinning it keeps a concurrent push from mixing two revisions.
        self.revision = directory.file_name().context("the cache path has no commit")?.to_string_lossy().into_owned();
        Ok(directory.to_owned())
    }

    /// Returns the snapshot directory, or `None` if `variant` is empty and the root is not a Laya directory.
    fn download_laya_files(&mut self, variant: &str, has_weights: bool) -> Result<Option<PathBuf>> {
        let prefix = if variant.is_empty() { String::new() } else { format!("{}/", variant.trim_end_matches('/')) };
        let config_name = format!("{prefix}{LAYA_CONFIG_NAME}");
        let directory = match self.download_file(&config_name, self.is_offline) {
            Ok(path) => self.pin_revision(&path, &config_name)?,
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) if variant.is_empty() => {
                return Ok(None);
            }
            Err(error) => return Err(self.describe_error(&config_name, error)),
        };
        for name in AUXILIARY_FILE_NAMES {
            self.download_optional(&format!("{prefix}{TOKENIZER_DIRECTORY_NAME}/{name}"))?;
        }
        self.download_optional(&format!("{prefix}{QUESTIONS_NAME}"))?;
        for name in [ENCODER_CONFIG_NAME].into_iter().chain(has_weights.then_some(SAFETENSORS_NAME)) {
            self.download_required(&format!("{prefix}{name}"))?;
        }
        Ok(Some(directory))
    }

    fn download_weights(&self) -> Result<()> {
        for name in WEIGHT_FILE_NAMES {
            let Some(path) = self.download_optional(name)? else { continue };
            if name.ends_with(INDEX_SUFFIX) {
                for shard_name in read_shard_names(&path)? {
                    self.download_required(&shard_name)?;
                }
            }
            return Ok(());
        }
        let remedy = if self.is_offline { "; unset HF_HUB_OFFLINE to download them" } else { "" };
        bail!("found no weights ({}){remedy}", WEIGHT_FILE_NAMES.join(", "))
    }

    fn download_required(&self, name: &str) -> Result<PathBuf> {
        self.download_file(name, self.is_offline).map_err(|error| self.describe_error(name, error))
    }

    fn download_optional(&self, name: &str) -> Result<Option<PathBuf>> {
        // The cache also records the files that a commit lacks, so a repeated run makes no request for them.
        let result = match self.download_file(name, true) {
            Err(HFError::LocalEntryNotFound { .. }) if !self.is_offline => self.download_file(name, false),
            cached => cached,
        };
        match result {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.describe_error(name, error)),
        }
    }

    fn download_file(&self, name: &str, is_cache_only: bool) -> Result<PathBuf, HFError> {
        let request = self.repository.download_file().filename(name).revision(self.revision.as_str());
        request.local_files_only(is_cache_only).progress(DownloadProgress::new(name)).send()
    }

    fn describe_error(&self, name: &str, error: HFError) -> anyhow::Error {
        match error {
            HFError::LocalEntryNotFound { .. } => anyhow!("{name} is not in the cache; unset HF_HUB_OFFLINE"),
            HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
                anyhow!("{name} was not found at revision {}; check the name and the revision", self.revision)
            }
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                anyhow!("access to {name} was denied; check the name, or set HF_TOKEN for a private or gated model")
            }
            other => anyhow!("{name}: {other}"),
        }
    }
}

/// Draws nothing until the first bytes arrive, so cached files print nothing.
struct DownloadProgress(ProgressBar);

impl DownloadProgress {
    fn new(name: &str) -> Self {
        let template = format!("downloading {} {{wide_bar}} {{bytes}}/{{total_bytes}}", name.replace(['{', '}'], ""));
        let style = ProgressStyle::with_template(&template).expect("the name contains no placeholder");
        Self(ProgressBar::no_length().with_style(style))
    }
}

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        let (completed, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if let [file] = files.as_slice() => {
                (file.bytes_completed, file.total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        if completed < total {
            self.0.set_length(total);
            self.0.set_position(completed);
        }
    }
}
