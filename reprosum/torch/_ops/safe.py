"""Ops whose result is uniquely defined. So are views, and ops on integers that have no rule.

A name may stand here only if tests/sweep runs it.
"""

_GROUPS = {
    "Creation": """empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros
        zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor eye fill
        zero lift lift_fresh lift_fresh_copy _efficientzerotensor _new_zeros_with_same_feature_meta
        resize resize_as set record_stream _pin_memory""",
    "Copies": """clone cat stack flip roll rot90 repeat tril triu diag_embed block_diag _unsafe_view
        unsafe_split unsafe_split_with_sizes constant_pad_nd reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col pixel_shuffle
        pixel_unshuffle channel_shuffle complex conj_physical _conj_physical select_scatter
        slice_scatter diagonal_scatter as_strided_scatter select_backward slice_backward
        diagonal_backward _chunk_cat _pack_padded_sequence _local_scalar_dense""",
    "Selection": """index _unsafe_index index_select gather take embedding masked_select masked_fill
        masked_scatter masked_scatter_backward index_fill where nonzero nonzero_static
        hardtanh_backward hardshrink hardshrink_backward softshrink_backward
        nan_to_num _unique _unique2 unique_consecutive unique_dim unique_dim_consecutive
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d""",
    "Comparison": """eq ne lt le gt ge equal allclose isnan isinf isposinf isneginf isin signbit all
        any count_nonzero argmax argmin cummax cummin searchsorted bucketize logical_and logical_or
        logical_not logical_xor is_same_size _has_same_storage_numel is_set_to is_pinned
        _assert_async _assert_tensor_metadata""",
    "Single operations": """neg sign copysign floor ceil trunc frac heaviside nextafter frexp
        _prelu_kernel _prelu_kernel_backward _amp_update_scale
        _amp_foreach_non_finite_check_and_unscale""",
    "Sparse structure": """_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
        sparse_coo_tensor sparse_compressed_tensor _sparse_compressed_tensor_with_dims _nnz
        sparse_dim dense_dim is_coalesced _coalesced sparse_mask sparse_resize
        sparse_resize_and_clear copy_sparse_to_sparse resize_as_sparse _sparse_sum_backward
        _sparse_mask_projection _spdiags""",
}
SAFE_GROUPS = {group: names.split() for group, names in _GROUPS.items()}
SAFE = {name for names in SAFE_GROUPS.values() for name in names}
