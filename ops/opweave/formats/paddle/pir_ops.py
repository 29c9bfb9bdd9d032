"""PIR's ops as the ops of a protobuf program that mean the same.

Each line is PIR's name, the older name, and then its inputs in order, its results after `>`, and the attributes that
were renamed. An input `Slot=attribute` becomes that attribute if it is a constant, and `-` is one that has no use.
"""

from dataclasses import dataclass

_OPS = """
add elementwise_add X Y
subtract elementwise_sub X Y
multiply elementwise_mul X Y
divide elementwise_div X Y
maximum elementwise_max X Y
minimum elementwise_min X Y
remainder elementwise_mod X Y
floor_divide elementwise_floordiv X Y
add_n sum X
all reduce_all X axis:dim keepdim:keep_dim
any reduce_any X axis:dim keepdim:keep_dim
sum reduce_sum X dim_tensor=dim keepdim:keep_dim dtype:out_dtype
mean reduce_mean X dim_tensor=dim axis:dim keepdim:keep_dim
max reduce_max X dim_tensor=dim keepdim:keep_dim
min reduce_min X dim_tensor=dim keepdim:keep_dim
prod reduce_prod X dim_tensor=dim keepdim:keep_dim
mean_all mean X
arange range Start End Step
argmax arg_max X axis_tensor=axis
argmin arg_min X axis_tensor=axis
argsort argsort X > Out Indices
array_length lod_array_length X
array_read read_from_array X I
array_to_tensor tensor_array_to_tensor X
assign_value assign_value -
batch_norm batch_norm X Mean Variance Scale Bias > Y data_format:data_layout
bicubic_interp bicubic_interp_v2 X OutSize SizeTensor Scale data_format:data_layout
bilinear_interp bilinear_interp_v2 X OutSize SizeTensor Scale data_format:data_layout
nearest_interp nearest_interp_v2 X OutSize SizeTensor Scale data_format:data_layout
box_coder box_coder PriorBox PriorBoxVar TargetBox > OutputBox
cast cast X dtype:out_dtype
clip clip X Min=min Max=max
concat concat X AxisTensor=axis
conv2d conv2d Input Filter > Output
conv3d conv3d Input Filter > Output
deformable_conv deformable_conv Input Offset Filter Mask > Output
depthwise_conv2d depthwise_conv2d Input Filter > Output
conv2d_transpose conv2d_transpose Input Filter output_size_tensor=output_size > Output
depthwise_conv2d_transpose conv2d_transpose Input Filter output_size_tensor=output_size > Output
cumsum cumsum X axis_tensor=axis
distribute_fpn_proposals distribute_fpn_proposals FpnRois RoisNum > MultiFpnRois MultiLevelRoIsNum RestoreIndex
dropout dropout X - p_tensor=dropout_prob p:dropout_prob mode:dropout_implementation
einsum einsum Operands
embedding lookup_table_v2 Ids W
expand expand_v2 X expand_shapes_tensor=shape
expand_as expand_as_v2 X Y
eye eye rows_tensor=num_rows columns_tensor=num_columns
flatten flatten_contiguous_range X
full fill_constant
full_batch_size_like fill_constant_batch_size_like Input
full_int_array assign_value value:values
full_like fill_any_like X ValueTensor=value
full_with_tensor fill_constant ValueTensor ShapeTensorList=shape
gather gather X Index Axis=axis
gather_nd gather_nd X Index
generate_proposals generate_proposals_v2 Scores BboxDeltas ImShape Anchors Variances > RpnRois RpnRoiProbs RpnRoisNum \
pre_nms_top_n:pre_nms_topN post_nms_top_n:post_nms_topN
grid_sample grid_sampler X Grid > Output
group_norm group_norm X Scale Bias > Y data_format:data_layout
hardsigmoid hard_sigmoid X
hardswish hard_swish X
hardtanh brelu X
index_put index_put x indices value > out
index_sample index_sample X Index
index_select index_select X Index axis:dim
instance_norm instance_norm X Scale Bias > Y
isinf isinf_v2 X
isnan isnan_v2 X
layer_norm layer_norm X Scale Bias > Y Mean Variance
leaky_relu leaky_relu X negative_slope:alpha
linspace linspace Start Stop Num
masked_select masked_select X Mask > Y
matmul matmul_v2 X Y transpose_x:trans_x transpose_y:trans_y
matrix_nms matrix_nms BBoxes Scores > Out Index RoisNum
max_pool2d_with_index max_pool2d_with_index X kernel_size:ksize
mish mish X lambda:threshold
multiclass_nms3 multiclass_nms3 BBoxes Scores RoisNum > Out Index NmsRoisNum
nms nms Boxes > KeepBoxesIdxs threshold:iou_threshold
nonzero where_index Condition
numel size Input
one_hot one_hot_v2 X depth_tensor=depth
pad pad X value_tensor=pad_value
pad3d pad3d X Paddings=paddings pad_value:value
pool2d pool2d X ksize_tensor=ksize
pool3d pool3d X kernel_size:ksize
pow pow X y:factor
prelu prelu X Alpha
prior_box prior_box Input Image > Boxes Variances
put_along_axis put_along_axis Input Index Value > Result axis:Axis reduce:Reduce include_self:Include_self
repeat_interleave repeat_interleave X repeats:Repeats axis:dim
repeat_interleave_with_tensor_index repeat_interleave X RepeatsTensor axis:dim
reshape reshape2 X ShapeTensor=shape
rnn rnn Input PreState WeightList SequenceLength - > Out - State
roi_align roi_align X ROIs RoisNum
roi_pool roi_pool X ROIs RoisNum
roll roll X ShiftsTensor=shifts
scale scale X ScaleTensor=scale
scatter scatter X Ids Updates
scatter_nd_add scatter_nd_add X Index Updates
set_value set_value Input StartsTensorList=starts EndsTensorList=ends StepsTensorList=steps
set_value_with_tensor set_value Input ValueTensor StartsTensorList=starts EndsTensorList=ends StepsTensorList=steps
shape shape Input
shape64 shape Input
slice slice Input StartsTensorList=starts EndsTensorList=ends
split split X SectionsTensorList=sections AxisTensor=axis
split_with_num split X AxisTensor=axis
squeeze squeeze2 X axes_tensor=axes
stack stack X > Y
strided_slice strided_slice Input StartsTensorList=starts EndsTensorList=ends StridesTensorList=strides
take_along_axis take_along_axis Input Index > Result axis:Axis
tile tile X repeat_times_tensor=repeat_times
topk top_k_v2 X K=k > Out Indices
transpose transpose2 X perm:axis
tril tril_triu X
triu tril_triu X
unfold unfold X > Y
unsqueeze unsqueeze2 X AxesTensorList=axes
unstack unstack X > Y
where where Condition X Y
yolo_box yolo_box X ImgSize > Boxes Scores
"""
IMPLIED: dict[str, dict[str, int]] = {"shape64": {"out_dtype": 3}, "triu": {"lower": 0}}
"""Attributes that PIR says with the op's name."""


@dataclass(frozen=True)
class Form:
    """The older op that a PIR op means: its type, its slots in PIR's order, and the attributes that were renamed."""

    type: str
    inputs: list[str]
    results: list[str]
    renamed: dict[str, str]


def _form(kind: str, *words: str) -> Form:
    inputs, _, results = " ".join(word for word in words if ":" not in word).partition(">")
    renamed = dict(word.split(":") for word in words if ":" in word)
    return Form(kind, inputs.split(), results.split() or ["Out"], renamed)


_FORMS = {name: _form(*words) for name, *words in map(str.split, _OPS.strip().splitlines())}


def form_of(name: str) -> Form:
    """How to translate a PIR op. One that is not listed keeps its name, and has one or two inputs."""
    return _FORMS.get(name) or _form(name, "X", "Y")
