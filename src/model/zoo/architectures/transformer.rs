//! The shared block alone. With RMSNorm it is Llama with other tensor names, and runs on the decoder's fused path.

use super::prelude::*;
use crate::backend::operations::NormKind;

pub static TRANSFORMER: Definition =
    Definition { configure, ..Definition::new("agron_transformer", "{}", |builder, _| builder.add_attention_block()) };

fn configure(builder: &mut Builder) -> Result<()> {
    builder.read_shared_norm()?;
    builder.is_decoder = builder.norm_style.kind == NormKind::Rms;
    Ok(())
}
