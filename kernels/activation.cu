// The activations of MLPs: the gated product = function(gate) * up, and dropout(function(input + bias)).
#include "common/dropout.cuh"
#include "common/functions.cuh"
#include "common/packet.cuh"

// Packets that a lane has in flight from each input.
constexpr int kActivationPacketCount = 2;

template <typename T>
struct GateParams {
    T* product;  // [row_count, column_count]; the backward pass reads its gradient here
    T* gate_up;  // [row_count, 2 * column_count]; the backward pass overwrites it with its gradient
    int row_count, column_count;
};
static_assert(sizeof(GateParams<float>) == 24);

template <typename Function, bool kIsBackward, typename T>
__device__ void run_activation(const GateParams<T>& params) {
    const RowSegment<kPacketLength<T>, kActivationPacketCount> segment(params.column_count);
    if (segment.row >= params.row_count) return;
    T* product_row = params.product + segment.row * params.column_count;
    T* gate_row = params.gate_up + segment.row * 2 * params.column_count;
    T* up_row = gate_row + params.column_count;
    Packet<T> gates[segment.kPacketCount], ups[segment.kPacketCount];
    segment.load(gates, gate_row);
    segment.load(ups, up_row);
    const auto multiply_by_gate = [&](T* row, const Packet<T>* factors) {
        segment.store(row, [&](int packet, int index) {
            return Function::evaluate(gates[packet][index]).value * factors[packet][index];
        });
    };
    if constexpr (kIsBackward) {
        Packet<T> gradients[segment.kPacketCount];
        segment.load(gradients, product_row);
        multiply_by_gate(up_row, gradients);
        segment.store(gate_row, [&](int packet, int index) {
            return gradients[packet][index] * ups[packet][index] * Function::evaluate(gates[packet][index]).derivative;
        });
    } else {
        multiply_by_gate(product_row, ups);
    }
}

template <typename T>
struct ActivationParams {
    T* output;       // [row_count, column_count]; the backward pass replaces its gradient here with that of `input`
    const T* input;  // [row_count, column_count]
    const T* bias;   // [column_count]
    DropoutParams dropout;
    int row_count, column_count;
};
static_assert(sizeof(ActivationParams<float>) == 56);

template <typename Function, bool kIsBackward, typename T>
__device__ void run_activation(const ActivationParams<T>& params) {
    constexpr int kLength = kPacketLength<T>;
    const RowSegment<kLength, kActivationPacketCount> segment(params.column_count);
    if (segment.row >= params.row_count) return;
    const int64_t offset = segment.row * params.column_count;
    Packet<T> inputs[segment.kPacketCount], bias[segment.kPacketCount], gradients[segment.kPacketCount];
    segment.load(inputs, params.input + offset);
    segment.load(bias, params.bias);
    if constexpr (kIsBackward) segment.load(gradients, params.output + offset);
    const DropoutMask mask = draw_row_mask<kActivationPacketCount, kLength>(params.dropout, segment.row,
                                                                            segment.first_column, segment.kColumnStep);
    segment.store(params.output + offset, [&](int packet, int index) {
        const auto [value, derivative] = Function::evaluate(inputs[packet][index] + bias[packet][index]);
        return mask.apply(params.dropout, packet * kLength + index,
                          kIsBackward ? gradients[packet][index] * derivative : value);
    });
}

#define DEFINE_PASSES(Params, Function, name)                         \
    extern "C" __global__ void __launch_bounds__(kSegmentThreadCount) \
        apply_##name(const __grid_constant__ Params params) {         \
        run_activation<Function, false>(params);                      \
    }                                                                 \
    extern "C" __global__ void __launch_bounds__(kSegmentThreadCount) \
        backpropagate_##name(const __grid_constant__ Params params) { \
        run_activation<Function, true>(params);                       \
    }
#define DEFINE_KERNELS(T, suffix)                                   \
    DEFINE_PASSES(GateParams<T>, Silu, swiglu_##suffix)             \
    DEFINE_PASSES(GateParams<T>, Gelu, geglu_##suffix)              \
    DEFINE_PASSES(ActivationParams<T>, Identity, identity_##suffix) \
    DEFINE_PASSES(ActivationParams<T>, Relu, relu_##suffix)         \
    DEFINE_PASSES(ActivationParams<T>, Gelu, gelu_##suffix)
FOR_EACH_OPERAND_TYPE(DEFINE_KERNELS)
