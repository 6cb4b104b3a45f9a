"""The kernels of onnxruntime-gpu for standard ops. Written by `python -m tools.cuda_table`."""

VERSION = "1.32.0"

# An op, the first and last of its versions, and the types of each type parameter. "*" is all of them.
TABLE = """\
Abs 13-13 T=i8,i16,i32,i64,u8,u16,u32,u64,bf16,f16,f32,f64
Add 14-14 T=i8,i16,i32,i64,u8,u16,u32,u64,bf16,f16,f32,f64
And 7-7 T=b T1=b
ArgMax 13-13 T=bf16,f16,f32,f64
ArgMin 13-13 T=bf16,f16,f32,f64
Attention 23-23 T1=bf16 T2=bf16 U=b,bf16
Attention 23-23 T1=f16 T2=f16 U=b,f16
Attention 23-23 T1=f32 T2=f32 U=b,f32
Attention 24-24 T1=bf16 T2=bf16 U=b,bf16
Attention 24-24 T1=f16 T2=f16 U=b,f16
Attention 24-24 T1=f32 T2=f32 U=b,f32
AveragePool 11-18 T=f16,f32,f64
AveragePool 19-21 T=f16,f32,f64
AveragePool 22-22 T=bf16,f16,f32,f64
BatchNormalization 15-15 T=f16 T1=f16 T2=f16
BatchNormalization 15-15 T=f32 T1=f32 T2=f32
BatchNormalization 15-15 T=f64 T1=f64 T2=f64
BitShift 11-27 T=u8,u16,u32,u64
BitShift 28-28 T=i8,i16,i32,i64,u8,u16,u32,u64
BitwiseAnd 18-18 T=i8,i16,i32,i64,u8,u16,u32,u64
BitwiseNot 18-18 T=i8,i16,i32,i64,u8,u16,u32,u64
BitwiseOr 18-18 T=i8,i16,i32,i64,u8,u16,u32,u64
BitwiseXor 18-18 T=i8,i16,i32,i64,u8,u16,u32,u64
Cast 13-18 T1=* T2=*
Cast 19-20 T1=* T2=*
Cast 21-22 T1=* T2=*
Cast 23-24 T1=* T2=*
Cast 25-27 T1=* T2=*
Cast 28-28 T1=* T2=*
Ceil 13-13 T=f16,f32,f64
Clip 13-13 T=i8,i64,u8,u64,f16,f32,f64
Compress 11-27 T=* T1=b
Compress 28-28 T=* T1=b
Concat 13-13 T=*
ConcatFromSequence 11-11
ConstantOfShape 9-20 T1=i64 T2=*
ConstantOfShape 21-22 T1=i64 T2=*
ConstantOfShape 23-24 T1=i64 T2=*
ConstantOfShape 25-25 T1=i64 T2=*
Conv 11-21 T=f16,f32,f64
Conv 22-22 T=bf16,f16,f32,f64
ConvTranspose 11-21 T=f16,f32,f64
ConvTranspose 22-22 T=f16,f32,f64
Cos 7-21 T=f16,f32,f64
Cos 22-22 T=bf16,f16,f32,f64
CumSum 14-14 T=i32,i64,u32,u64,f16,f32,f64 T2=i32,i64
DeformConv 19-21 T=f16,f32,f64
DeformConv 22-22 T=bf16,f16,f32,f64
DepthToSpace 13-27 T=f16,f32,f64
DepthToSpace 28-28 T=f16,f32,f64
DequantizeLinear 13-18 T=i8,u8
DequantizeLinear 19-20 T1=i8,u8 T2=f16
DequantizeLinear 19-20 T1=i8,u8 T2=f32
DequantizeLinear 21-22 T1=i8,u8 T2=f16
DequantizeLinear 21-22 T1=i8,u8 T2=f32
DequantizeLinear 23-24 T1=i8,u8 T2=f16 T3=f16
DequantizeLinear 23-24 T1=i8,u8 T2=f32 T3=f32
DequantizeLinear 25-25 T1=i8,u8 T2=f16 T3=f16
DequantizeLinear 25-25 T1=i8,u8 T2=f32 T3=f32
Div 14-14 T=i8,i16,i32,i64,u8,u16,u32,u64,bf16,f16,f32,f64
Dropout 13-13 T=bf16,f16,f32,f64 T1=bf16,f16,f32,f64 T2=b
Einsum 12-27 T=f16,f32,f64
Einsum 28-28 T=f16,f32,f64
Elu 6-6 T=f16,f32,f64
Equal 13-18 T=b,i32,i64,u32,u64,f16,f32,f64 T1=b
Equal 19-19 T=b,i32,i64,u32,u64,f16,f32,f64 T1=b
Erf 13-13 T=bf16,f16,f32,f64
Exp 13-13 T=bf16,f16,f32,f64
Expand 13-13 T=*
EyeLike 9-9 T1=i32,i64,u64,f32,f64 T2=i32,i64,u64,f32,f64
Flatten 13-20 T=*
Flatten 21-22 T=*
Flatten 23-24 T=*
Flatten 25-25 T=*
Floor 13-13 T=f16,f32,f64
GRU 14-21 T=f16,f32,f64 T1=i32
GRU 22-22 T=f16,f32,f64 T1=i32
Gather 13-13 T=* Tind=i32,i64
GatherElements 13-13 T=* Tind=i32,i64
GatherND 13-13 T=b,i64,bf16,f16,f32,f64 indices=i64
Gelu 20-20 T=bf16,f16,f32,f64
Gemm 13-13 T=bf16,f16,f32,f64
GlobalAveragePool 1-21 T=f16,f32,f64
GlobalAveragePool 22-22 T=f16,f32,f64
GlobalMaxPool 1-21 T=f16,f32,f64
GlobalMaxPool 22-22 T=f16,f32,f64
Greater 13-13 T=i32,i64,u32,u64,f16,f32,f64 T1=b
GreaterOrEqual 16-16 T=i32,i64,u32,u64,f16,f32,f64 T1=b
GridSample 16-19 T1=f32 T2=f32
GridSample 20-21 T1=f32 T2=f32
GridSample 22-22 T1=f32 T2=f32
HardSigmoid 6-21 T=f16,f32,f64
HardSigmoid 22-22 T=bf16,f16,f32,f64
HardSwish 14-21 T=f16,f32,f64
HardSwish 22-22 T=bf16,f16,f32,f64
Identity 14-18 V=*
Identity 19-20 V=*
Identity 21-22 V=*
Identity 23-24 V=*
Identity 25-25 V=*
If 13-18 B=b V=*
If 19-20 B=b V=*
If 21-22 B=b V=*
If 23-24 B=b V=*
If 25-25 B=b V=*
InstanceNormalization 6-6 T=f16,f32,f64
IsInf 10-19 T1=f32,f64 T2=b
IsInf 20-20 T1=bf16,f16,f32,f64 T2=b
IsNaN 13-19 T1=bf16,f16,f32,f64 T2=b
IsNaN 20-20 T1=bf16,f16,f32,f64 T2=b
LRN 13-13 T=f16,f32,f64
LSTM 14-21 T=f16,f32,f64 T1=i32
LSTM 22-22 T=f16,f32,f64 T1=i32
LayerNormalization 17-17 T=bf16,f16,f32,f64 U=f32
LeakyRelu 16-16 T=f16,f32,f64
Less 13-13 T=i32,i64,u32,u64,f16,f32,f64 T1=b
LessOrEqual 16-16 T=i32,i64,u32,u64,f16,f32,f64 T1=b
Log 13-13 T=f16,f32,f64
LogSoftmax 13-13 T=f16,f32,f64
Loop 13-18 B=b I=i64 V=*
Loop 19-20 B=b I=i64 V=*
Loop 21-22 B=b I=i64 V=*
Loop 23-24 B=b I=i64 V=*
Loop 25-25 B=b I=i64 V=*
LpNormalization 1-21 T=f16,f32
LpNormalization 22-22 T=bf16,f16,f32
MatMul 13-13 T=bf16,f16,f32,f64
MatMulInteger 10-10 T1=i8 T2=i8 T3=i32
Max 13-13 T=i32,i64,u32,u64,bf16,f16,f32,f64
MaxPool 12-12 I=i64 T=f16
MaxPool 12-12 I=i64 T=f32
MaxPool 12-12 I=i64 T=f64
MaxPool 12-12 I=i64 T=i8
MaxPool 12-12 I=i64 T=u8
Min 13-13 T=i32,i64,u32,u64,bf16,f16,f32,f64
Mod 13-27 T=i32,i64,u32,u64,bf16,f16,f32,f64
Mod 28-28 T=i32,i64,u32,u64,bf16,f16,f32,f64
Mul 14-14 T=i8,i16,i32,i64,u8,u16,u32,u64,bf16,f16,f32,f64
Neg 13-13 T=i8,i16,i32,i64,bf16,f16,f32,f64
NonMaxSuppression 11-11
NonZero 13-13 T=b,i32,i64,u8,f16,f32
Not 1-1 T=b
OneHot 11-27 T1=i32 T2=i32 T3=f16
OneHot 11-27 T1=i32 T2=i32 T3=f32
OneHot 11-27 T1=i64 T2=i64 T3=f16
OneHot 11-27 T1=i64 T2=i64 T3=f32
OneHot 11-27 T1=i64 T2=i64 T3=i64
OneHot 28-28 T1=i32 T2=i32 T3=bf16
OneHot 28-28 T1=i32 T2=i32 T3=f16
OneHot 28-28 T1=i32 T2=i32 T3=f32
OneHot 28-28 T1=i64 T2=i64 T3=bf16
OneHot 28-28 T1=i64 T2=i64 T3=f16
OneHot 28-28 T1=i64 T2=i64 T3=f32
OneHot 28-28 T1=i64 T2=i64 T3=i64
Or 7-7 T=b T1=b
PRelu 16-16 T=f16,f32,f64
Pad 18-18 T=b,bf16,f16,f32,f64
Pad 19-20 T=b,bf16,f16,f32,f64
Pad 21-22 T=b,bf16,f16,f32,f64
Pad 23-23 T=b,bf16,f16,f32,f64
Pad 24-24 T=b,bf16,f16,f32,f64
Pad 25-25 T=b,bf16,f16,f32,f64
Pow 15-15 T=i32,i64,bf16,f16,f32,f64 T1=i32,i64,bf16,f16,f32,f64
QuantizeLinear 13-18 T1=f32 T2=i8
QuantizeLinear 13-18 T1=f32 T2=u8
QuantizeLinear 19-20 T1=f16,f32 T2=i8
QuantizeLinear 19-20 T1=f16,f32 T2=u8
QuantizeLinear 21-22 T1=f16,f32 T2=i8
QuantizeLinear 21-22 T1=f16,f32 T2=u8
QuantizeLinear 23-24 T1=f16 T2=f16 T3=i8
QuantizeLinear 23-24 T1=f16 T2=f16 T3=u8
QuantizeLinear 23-24 T1=f32 T2=f32 T3=i8
QuantizeLinear 23-24 T1=f32 T2=f32 T3=u8
QuantizeLinear 25-25 T1=f16 T2=f16 T3=i8
QuantizeLinear 25-25 T1=f16 T2=f16 T3=u8
QuantizeLinear 25-25 T1=f32 T2=f32 T3=i8
QuantizeLinear 25-25 T1=f32 T2=f32 T3=u8
RMSNormalization 23-23 T=bf16 V=bf16
RMSNormalization 23-23 T=f16,f32 V=f16
RMSNormalization 23-23 T=f16,f32 V=f32
RMSNormalization 23-23 T=f64 V=f64
RNN 14-21 T=f16,f32,f64 T1=i32
RNN 22-22 T=f16,f32,f64 T1=i32
RandomNormal 1-21 T=f16,f32,f64
RandomNormal 22-22 T=bf16,f16,f32,f64
RandomNormalLike 1-21 T1=* T2=f16,f32,f64
RandomNormalLike 22-22 T1=* T2=bf16,f16,f32,f64
RandomUniform 1-21 T=f16,f32,f64
RandomUniform 22-22 T=bf16,f16,f32,f64
RandomUniformLike 1-21 T1=* T2=f16,f32,f64
RandomUniformLike 22-22 T1=* T2=bf16,f16,f32,f64
Range 11-26 T=i16,i32,i64,f32,f64
Range 27-27 T=i16,i32,i64,f32,f64
Reciprocal 13-13 T=f16,f32,f64
ReduceL1 18-18 T=i32,f16,f32,f64
ReduceL2 18-18 T=i32,f16,f32,f64
ReduceLogSum 18-18 T=f16,f32,f64
ReduceLogSumExp 18-18 T=f16,f32,f64
ReduceMax 18-19 T=i8,i32,i64,u8,f16,f32,f64
ReduceMax 20-20 T=i8,i32,i64,u8,f16,f32,f64
ReduceMean 18-18 T=i32,bf16,f16,f32,f64
ReduceMin 18-19 T=i8,i32,i64,u8,f16,f32,f64
ReduceMin 20-20 T=i8,i32,i64,u8,f16,f32,f64
ReduceProd 18-18 T=i32,f16,f32,f64
ReduceSum 13-13 T=i32,i64,bf16,f16,f32,f64
ReduceSumSquare 18-18 T=f16,f32,f64
Relu 14-14 T=bf16,f16,f32,f64
Reshape 14-18 T=* shape=i64
Reshape 19-20 T=* shape=i64
Reshape 21-22 T=* shape=i64
Reshape 23-24 T=* shape=i64
Reshape 25-25 T=* shape=i64
Resize 18-18 T1=i32,u8,f16,f32,f64
Resize 19-19 T1=i32,u8,f16,f32,f64
ReverseSequence 10-27 T=*
ReverseSequence 28-28 T=*
RoiAlign 16-21 T1=f16,f32,f64 T2=i64
RoiAlign 22-22 T1=bf16,f16,f32,f64 T2=i64
RotaryEmbedding 23-23 M=i64 T=bf16
RotaryEmbedding 23-23 M=i64 T=f16
RotaryEmbedding 23-23 M=i64 T=f32
Round 11-21 T=f16,f32,f64
Round 22-22 T=f16,f32,f64
Scan 16-18 V=*
Scan 19-20 V=*
Scan 21-22 V=*
Scan 23-24 V=*
Scan 25-25 V=*
ScatterElements 18-18 T=* Tind=i32,i64
ScatterND 18-18 T=*
Selu 6-6 T=f16,f32,f64
SequenceAt 11-11 I=i32,i64 T=*
SequenceConstruct 11-11 T=*
SequenceEmpty 11-11
SequenceErase 11-11 I=i32,i64
SequenceInsert 11-11 I=i32,i64
SequenceLength 11-11 I=i64
Shape 15-18 T=* T1=i64
Shape 19-20 T=* T1=i64
Shape 21-22 T=* T1=i64
Shape 23-24 T=* T1=i64
Shape 25-25 T=* T1=i64
Shrink 9-9 T=i8,i16,i32,i64,u8,u16,u32,u64,f16,f32,f64
Sigmoid 13-13 T=bf16,f16,f32,f64
Sign 13-13 T=i8,i16,i32,i64,u8,u16,u32,u64,bf16,f16,f32,f64
Sin 7-21 T=f16,f32,f64
Sin 22-22 T=bf16,f16,f32,f64
Size 13-20 T=* T1=i64
Size 21-22 T=* T1=i64
Size 23-24 T=* T1=i64
Size 25-25 T=* T1=i64
Slice 13-13 T=* Tind=i32
Slice 13-13 T=* Tind=i64
Softmax 13-13 T=bf16,f16,f32,f64
Softplus 1-21 T=f16,f32,f64
Softplus 22-22 T=bf16,f16,f32,f64
Softsign 1-21 T=f16,f32,f64
Softsign 22-22 T=bf16,f16,f32,f64
SpaceToDepth 13-27 T=f16,f32,f64
SpaceToDepth 28-28 T=f16,f32,f64
Split 18-18 T=*
Sqrt 13-13 T=bf16,f16,f32,f64
Squeeze 13-20 T=*
Squeeze 21-22 T=*
Squeeze 23-23 T=*
Squeeze 24-24 T=*
Squeeze 25-25 T=*
Sub 14-14 T=i8,i16,i32,i64,u8,u16,u32,u64,bf16,f16,f32,f64
Sum 13-13 T=bf16,f16,f32,f64
Tanh 13-13 T=bf16,f16,f32,f64
TensorScatter 24-24 T=*
ThresholdedRelu 1-1 T=f16,f32,f64
ThresholdedRelu 10-10 T=f16,f32,f64
Tile 13-13 T=i32,i64,bf16,f16,f32,f64 T1=i64
TopK 11-23 I=i64 T=i8,i16,i32,i64,u8,f16,f32,f64
TopK 24-24 I=i64 T=i8,i16,i32,i64,u8,bf16,f16,f32,f64
Transpose 13-20 T=*
Transpose 21-22 T=*
Transpose 23-24 T=*
Transpose 25-25 T=*
Trilu 14-14 T=*
Unsqueeze 13-20 T=*
Unsqueeze 21-22 T=*
Unsqueeze 23-23 T=*
Unsqueeze 24-24 T=*
Unsqueeze 25-25 T=*
Where 16-16 B=b T=bf16
Where 16-16 B=b T=f16
Where 16-16 B=b T=f32
Where 16-16 B=b T=f64
Where 16-16 B=b T=i32
Where 16-16 B=b T=i64
Where 16-16 B=b T=u8
Xor 7-7 T=b T1=b
"""

# Ops that are defined by simpler ones, but that the CPU provider takes whole if CUDA does not.
KEPT_WHOLE = """\
AffineGrid Attention BlackmanWindow Celu Clip DepthToSpace DynamicQuantizeLinear Elu Gelu Gemm GreaterOrEqual
HammingWindow HannWindow HardSigmoid LayerNormalization LeakyRelu LessOrEqual LogSoftmax MeanVarianceNormalization
PRelu RMSNormalization Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare Relu RotaryEmbedding
Selu Shrink Softmax Softplus Softsign SpaceToDepth ThresholdedRelu
""".split()  # noqa: SIM905
