//! The names of the kernels' arguments, which a `.pte` gives only by position.

/// Operators, each with or without its namespace or overload, and their arguments before the outputs.
const SIGNATURES: &[(&str, &str)] = &[
    ("_adaptive_avg_pool2d", "self output_size"),
    ("_cdist_forward", "x1 x2 p compute_mode"),
    (
        "abs acos acosh alias_copy any.all_out asin asinh atan atanh bitwise_not ceil cos cosh detach_copy \
        erf exp expm1 floor isinf isnan lift_fresh_copy log log10 log1p log2 logical_not max.unary_out \
        min.unary_out neg nonzero reciprocal relu round rsqrt sigmoid sign sin sinh sqrt t_copy tan tanh \
        trunc view_as_real_copy _local_scalar_dense sym_numel fallback",
        "self",
    ),
    ("_log_softmax _softmax", "self dim half_to_float"),
    ("_native_batch_norm_legit", "input weight bias running_mean running_var training momentum eps"),
    ("_native_batch_norm_legit.no_stats_out", "input weight bias training momentum eps"),
    ("_native_batch_norm_legit_no_training", "input weight bias running_mean running_var momentum eps"),
    ("_pdist_forward", "self p"),
    ("_to_copy", "self non_blocking memory_format"),
    ("_to_dim_order_copy _clone_dim_order", "self non_blocking dim_order"),
    ("_empty_dim_order", "size dim_order"),
    ("add rsub sub", "self other alpha"),
    ("addmm", "self mat1 mat2 beta alpha"),
    ("amax amin any argmax argmin max min", "self dim keepdim"),
    ("arange", "end"),
    ("arange.start_out", "start end step"),
    ("as_strided_copy", "self size stride storage_offset"),
    (
        "atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor bmm div eq \
        floor_divide fmod ge gt le logical_and logical_or logical_xor lt maximum minimum mm mul ne pow \
        remainder",
        "self other",
    ),
    ("avg_pool2d", "self kernel_size stride padding ceil_mode count_include_pad divisor_override"),
    ("bucketize", "self boundaries out_int32 right"),
    ("cat stack", "tensors dim"),
    ("clamp", "self min max"),
    ("clone", "self memory_format"),
    ("constant_pad_nd", "self pad value"),
    ("convolution", "input weight bias stride padding dilation transposed output_padding groups"),
    ("copy copy_", "self src non_blocking"),
    ("glu squeeze_copy sym_size unbind_copy unsqueeze_copy", "self dim"),
    ("cumsum", "self dim dtype"),
    ("diagonal_copy", "self offset dim1 dim2"),
    ("div.Scalar_mode_out div.out_mode", "self other rounding_mode"),
    ("embedding", "weight indices padding_idx scale_grad_by_freq sparse"),
    ("empty", "size memory_format"),
    ("elu", "self alpha scale input_scale"),
    ("expand_copy", "self size implicit"),
    ("fill", "self value"),
    ("flip permute_copy", "self dims"),
    ("full", "size fill_value"),
    ("full_like", "self fill_value memory_format"),
    ("gather", "self dim index sparse_grad"),
    ("gelu", "self approximate"),
    ("grid_sampler_2d", "input grid interpolation_mode padding_mode align_corners"),
    ("hardtanh", "self min_val max_val"),
    ("index", "self indices"),
    ("index_put index_put_", "self indices values accumulate"),
    ("index_select select_copy", "self dim index"),
    ("leaky_relu", "self negative_slope"),
    ("linear", "input weight bias"),
    ("_fft_r2c", "self dim normalization onesided"),
    ("logit", "self eps"),
    ("masked_fill", "self mask value"),
    ("masked_scatter", "self mask source"),
    ("masked_select", "self mask"),
    ("max_pool2d_with_indices", "self kernel_size stride padding dilation ceil_mode"),
    ("mean prod.int_out sum", "self dim keepdim dtype"),
    ("mean.dtype_out prod", "self dtype"),
    ("narrow_copy", "self dim start length"),
    ("native_dropout", "input p train"),
    ("native_group_norm", "input weight bias N C HxW group eps"),
    ("native_layer_norm", "input normalized_shape weight bias eps"),
    ("ones zeros", "size"),
    ("pixel_shuffle", "self upscale_factor"),
    ("pixel_unshuffle", "self downscale_factor"),
    ("repeat", "self repeats"),
    (
        "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d \
        replication_pad3d",
        "self padding",
    ),
    ("roll", "self shifts dims"),
    ("scalar_tensor", "s"),
    ("scatter scatter_add", "self dim index src"),
    ("scatter.value_out", "self dim index value"),
    ("select_scatter", "self src dim index"),
    ("slice_copy", "self dim start end step"),
    ("slice_scatter", "self src dim start end step"),
    ("split_copy", "self split_size dim"),
    ("split_with_sizes_copy", "self split_sizes dim"),
    ("topk", "self k dim largest sorted"),
    ("transpose_copy", "self dim0 dim1"),
    ("tril", "self diagonal"),
    ("unfold_copy", "self dimension size step"),
    ("_upsample_bicubic2d_aa _upsample_bilinear2d_aa", "self output_size align_corners scales_h scales_w"),
    ("upsample_bilinear2d", "input output_size align_corners scale_factors"),
    ("upsample_nearest2d", "input output_size scale_factors"),
    ("var.correction_out var_mean", "self dim correction keepdim"),
    ("var", "self dim unbiased keepdim"),
    ("view_copy", "self size"),
    ("where", "condition self other"),
    ("update_cache", "value cache start_pos"),
    ("update_cache_with_indices", "value cache start_pos indices"),
    ("custom_sdpa", "query key value start_pos attn_mask drpout_p is_causal scale"),
    (
        "custom_quantized_sdpa",
        "query key value start_pos attn_mask drpout_p is_causal scale q_zero_points q_scales k_zero_points k_scales \
        v_zero_points v_scales is_seq_at_dim_2",
    ),
    (
        "sdpa_with_kv_cache",
        "query key value key_cache value_cache start_pos seq_len attn_mask drpout_p is_causal scale",
    ),
    (
        "embedding_2bit embedding_4bit embedding_byte",
        "weight weight_scales weight_zero_points weight_quant_min weight_quant_max indices",
    ),
    (
        "embedding_2bit.dtype_out embedding_4bit.dtype_out embedding_byte.dtype_out",
        "weight weight_scales weight_zero_points weight_quant_min weight_quant_max indices dtype",
    ),
    ("quantize_per_tensor quantize_per_token", "input scale zero_point quant_min quant_max dtype"),
    ("dequantize_per_tensor dequantize_per_token", "input scale zero_point quant_min quant_max dtype out_dtype"),
    ("quantize_per_channel", "input scales zero_points axis quant_min quant_max dtype"),
    ("dequantize_per_channel", "input scales zero_points axis quant_min quant_max dtype out_dtype"),
    ("choose_qparams", "input quant_min quant_max eps dtype"),
    ("choose_qparams_per_token_asymmetric", "input dtype"),
    (
        "quantized_decomposed.add",
        "a a_scale a_zero_point a_quant_min a_quant_max b b_scale b_zero_point b_quant_min b_quant_max \
        out_scale out_zero_point out_quant_min out_quant_max",
    ),
];

/// The target that the importer of PyTorch's operators knows a kernel as, and the names of its arguments.
pub fn find(kernel: &str) -> Option<(String, Vec<&'static str>)> {
    let ((namespace, name), overload) = (kernel.rsplit_once('.')?.0.split_once('.')?, kernel.rsplit('.').next()?);
    if namespace == "executorch_prim" {
        return Some(match name {
            "et_view" => ("torch.ops.aten.view_copy.default".to_owned(), vec!["self", "size"]),
            "sym_ite" => (format!("torch.{name}"), vec!["b", "t", "f"]),
            "sym_max" | "sym_min" => (format!("torch.{name}"), vec!["a", "b"]),
            "sym_float" | "sym_int" | "sym_not" => (format!("torch.{name}"), vec!["a"]),
            "ceil" | "trunc" => (format!("math.{name}"), vec!["a"]),
            "neg" => (format!("_operator.{name}"), vec!["a"]),
            _ => (format!("_operator.{name}"), vec!["a", "b"]),
        });
    }
    let listed = |key: &str| {
        SIGNATURES.iter().find(|(operators, _)| operators.split_whitespace().any(|operator| operator == key))
    };
    let (_, arguments) = listed(&format!("{namespace}.{name}"))
        .or_else(|| listed(&format!("{name}.{overload}")))
        .or_else(|| listed(name))?;
    Some((format!("torch.ops.{kernel}"), arguments.split_whitespace().collect()))
}
