// Reading a row of logits whose padding holds garbage.
#pragma once
#include "packet.cuh"

// Replaces the elements of packet number `packet` that lie past `vocab_size` by `padding`.
template <typename T>
__device__ Packet<T> mask_padding(const Packet<T>& values, int packet, int vocab_size, float padding = kMaskedScore) {
    const int valid_count = vocab_size - packet * kPacketLength<T>;
    if (valid_count >= kPacketLength<T>) return values;
    return Packet<T>::generate([&](int index) { return index < valid_count ? values[index] : padding; });
}

// The running maximum of a row's logits, the first packet that holds it, and the sum of 2^(scale (logit - maximum)).
struct Softmax {
    float maximum = kMaskedScore, sum = 0.0f;
    int best_packet = 0;

    template <typename T>
    __device__ void add(const Packet<T>& values, int packet, float scale) {
        float new_maximum = maximum;
#pragma unroll
        for (int index = 0; index < kPacketLength<T>; ++index) new_maximum = fmaxf(new_maximum, values[index]);
        if (new_maximum > maximum) best_packet = packet;
        float packet_sum = 0.0f;
#pragma unroll
        for (int index = 0; index < kPacketLength<T>; ++index) {
            packet_sum += compute_exp2((values[index] - new_maximum) * scale);
        }
        sum = sum * compute_exp2((maximum - new_maximum) * scale) + packet_sum;
        maximum = new_maximum;
    }
};
