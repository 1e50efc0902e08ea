//! The files of a run, all validated before anything is written or deleted.

use anyhow::{Context, Result};

use super::dataset::{Dataset, list_files};
use super::settings::SupervisedSettings;
use crate::console::{print_line, print_notice};
use crate::data::pipeline::TextPipeline;
use crate::formats::source::{ModelSource, RequiredFiles, list_auxiliary_files};
use crate::model::initialization::create_config;
use crate::model::stored::StoredModel;
use crate::train::InputFile;

pub struct Inputs {
    pub model: StoredModel,
    pub teacher: Option<StoredModel>,
    pub pipeline: TextPipeline,
    pub dataset: Dataset,
}

impl Inputs {
    pub fn open(settings: &SupervisedSettings) -> Result<Self> {
        let SupervisedSettings { data, overrides, .. } = settings;
        // A mistyped path should not wait for a download.
        [&data.data, &data.eval_data].into_iter().try_for_each(|paths| list_files(data.job, paths).map(drop))?;
        let required_files = if settings.arch.is_some() { RequiredFiles::Tokenizer } else { RequiredFiles::Model };
        let source = ModelSource::resolve(&settings.model, required_files)?;
        let open_teacher =
            |argument| StoredModel::open(&ModelSource::resolve(argument, RequiredFiles::Model)?, &Default::default());
        let teacher = settings.teacher.as_deref().map(open_teacher).transpose().context("--teacher")?;
        let pipeline = TextPipeline::open(&source, teacher.as_ref().map(|teacher| &teacher.source), &settings.text)?;
        let mut model = match settings.arch.zip(settings.size) {
            Some((architecture, size)) => {
                let config = create_config(architecture, size, &pipeline.tokenizer)?;
                StoredModel::initialize(source, config, overrides, settings.training.seed)?
            }
            None => StoredModel::open(&source, overrides).context("--model")?,
        };
        model.check_trainable()?;
        model.add_adapter(&settings.adapter, &settings.model, settings.training.seed)?;
        if settings.dpo_beta.is_some() && model.adapter.as_ref().is_some_and(|adapter| adapter.has_dropout()) {
            print_notice("dpo ignores lora_dropout, so that the model starts equal to its reference");
        }
        model.notices.iter().chain(&pipeline.notices).for_each(print_notice);
        // Both models must have an embedding for each id.
        let mut config = model.config_json.clone();
        config["vocab_size"] =
            teacher.iter().fold(model.config.vocab_size, |size, teacher| size.min(teacher.config.vocab_size)).into();
        let dataset = Dataset::load(data, &pipeline, &config)?;
        let [training_count, held_out_count] =
            [&dataset.training, &dataset.held_out].map(|split| split.get_record_count());
        print_line(format_args!("{training_count} training sequences, {held_out_count} held out"));
        Ok(Self { model, teacher, pipeline, dataset })
    }

    /// Returns the checksum of every file whose content alters the run. Those of `--model` identify DPO's reference.
    pub fn compute_checksums(&self, settings: &SupervisedSettings) -> Result<Vec<InputFile>> {
        let mut groups = vec![
            ("--model", self.model.list_files()?),
            ("--model", list_auxiliary_files(self.model.source.directory())),
            ("--adapter", self.model.list_adapter_files()),
            ("--teacher", self.teacher.as_ref().map_or(Ok(Vec::new()), StoredModel::list_files)?),
            ("--data", list_files(settings.data.job, &settings.data.data)?),
            ("--eval-data", list_files(settings.data.job, &settings.data.eval_data)?),
        ];
        groups.extend(self.pipeline.list_input_files(&settings.text));
        let mut files = InputFile::read_groups(&groups)?;
        // A pipe cannot be read again, so the tokens stand for its content.
        for file in files.iter_mut().filter(|file| !file.path.is_file()) {
            file.checksum.append(bytemuck::cast_slice(&self.dataset.tokens));
        }
        Ok(files)
    }
}
