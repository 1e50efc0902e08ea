//! The parameters of `kernels/common/dropout.cuh`.

use super::launch::define_params;
use crate::backend::operations::Dropout;

define_params! {
    struct DropoutParams: 24 { rows: u64, site: u32, threshold: u32, scale: f32, padding: i32 }
}

impl DropoutParams {
    pub(super) fn new(dropout: Option<Dropout>) -> Self {
        dropout.map_or(Self { scale: 1.0, ..Default::default() }, |dropout| Self {
            rows: dropout.rows.address(),
            site: dropout.site,
            threshold: dropout.get_threshold(),
            scale: dropout.get_scale(),
            padding: 0,
        })
    }
}
