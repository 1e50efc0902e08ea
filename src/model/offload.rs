//! A decoder's layers in host memory. They take turns in two slots on the device: one is filled while the other is read.

use std::ops::Range;

use anyhow::Result;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::layout::{Parameter, ParameterLayout};
use super::parameters::allocate_zeros;
use crate::backend::{DType, Device, HostBuffer, Tensor};

const SLOT_COUNT: usize = 2;

pub struct OffloadedLayers {
    /// Each layer's operands and their target. Empty on a planning device.
    layers: Vec<(Box<dyn HostBuffer>, Tensor)>,
}

impl OffloadedLayers {
    /// Returns the layers, and the device's buffer with its layout, in which each layer's ranges lie in its slot.
    pub fn load(
        device: &Device,
        layout: &ParameterLayout,
        layer_count: usize,
        mut read_parameter: impl FnMut(&Parameter) -> Result<Vec<f32>>,
    ) -> Result<(Self, Tensor, ParameterLayout)> {
        let layer_ranges = layout.list_layer_ranges(layer_count);
        let all_layers = layer_ranges[0].start..layer_ranges[layer_count - 1].end;
        let slot_size = layer_ranges.iter().map(Range::len).max().unwrap_or(0);
        let get_slot_start = |index: usize| all_layers.start + index % SLOT_COUNT * slot_size;
        let slots_end = all_layers.start + SLOT_COUNT * slot_size;
        let relocate = |offset: usize| match layer_ranges.iter().position(|range| range.contains(&offset)) {
            Some(index) => offset - layer_ranges[index].start + get_slot_start(index),
            None if offset < all_layers.start => offset,
            None => offset - all_layers.end + slots_end,
        };
        let parameters = layout.parameters.iter().map(|parameter| {
            let start = relocate(parameter.range.start);
            Parameter { range: start..start + parameter.range.len(), ..parameter.clone() }
        });
        let resident =
            ParameterLayout { parameters: parameters.collect(), element_count: relocate(layout.element_count) };
        let operands = allocate_zeros(device, device.dtype(), resident.element_count)?;
        let mut layers = Vec::new();
        if device.is_planning() {
            return Ok((Self { layers }, operands, resident));
        }

        for (parameter, target) in layout.parameters.iter().zip(&resident.parameters) {
            if !all_layers.contains(&parameter.range.start) {
                device.upload_floats(&operands.slice_columns(target.range.clone()), &read_parameter(parameter)?)?;
            }
        }
        let element_size = device.dtype().get_size();
        // Words, so that it is aligned for both dtypes.
        let mut words = vec![0u32; slot_size * element_size / 4];
        for (index, range) in layer_ranges.iter().enumerate() {
            let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut words)[..range.len() * element_size];
            for parameter in layout.parameters.iter().filter(|parameter| range.contains(&parameter.range.start)) {
                let values = read_parameter(parameter)?;
                let target = &mut bytes[(parameter.range.start - range.start) * element_size..];
                let target = &mut target[..values.len() * element_size];
                match device.dtype() {
                    DType::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(target).convert_from_f32_slice(&values),
                    _ => target.copy_from_slice(bytemuck::cast_slice(&values)),
                }
            }
            let slot = operands.slice_columns(get_slot_start(index)..get_slot_start(index) + range.len());
            layers.push((device.backend().create_host_buffer(bytes)?, slot));
        }
        Ok((Self { layers }, operands, resident))
    }

    /// Call with each index in order, before that layer's first operation. Starts the copy of the next layer.
    pub fn fetch_layer(&self, device: &Device, index: usize) -> Result<()> {
        device.run_operation("fetch_layer", || {
            let (buffer, slot) = &self.layers[index];
            if index == 0 {
                buffer.start_copy(slot)?;
            }
            // That slot's last reader, the previous layer, is already queued.
            self.layers.get(index + 1).map_or(Ok(()), |(buffer, slot)| buffer.start_copy(slot))?;
            buffer.finish_copy()
        })
    }
}
