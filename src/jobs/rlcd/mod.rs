//! RLCD: fine-tuning of Laya decision models.

pub mod step;
