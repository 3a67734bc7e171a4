//! Compares copies of seeded random layouts with a naive reference implementation.

use dlferry_bridge::{CopyPolicy::*, *};
use fastrand::Rng;

/// Generates a permuted, stepped, reversed and broadcast layout. Returns its shape, its strides,
/// its first element's offset and its buffer's length, all in elements.
fn make_random_layout(rng: &mut Rng) -> (Vec<i64>, Vec<i64>, i64, i64) {
    let rank = rng.usize(1..=5);
    let max_dim = [300, 70, 20, 7, 4][rank - 1];
    let mut axes = Vec::new();
    let (mut extent, mut first_offset) = (1, 0);
    for _ in 0..rank {
        let (dim, step) =
            (rng.i64(1..=max_dim), *rng.choice(&[1, 1, 1, 1, 2, 3, 4, -1, -2, 0]).unwrap());
        axes.push((dim, step * extent));
        first_offset += (dim - 1) * (-step * extent).max(0);
        extent *= dim * i64::abs(step).max(1);
    }
    axes.reverse();
    if rng.bool() {
        rng.shuffle(&mut axes);
    }
    let (shape, strides) = axes.into_iter().unzip();
    (shape, strides, first_offset, extent)
}

fn compute_offsets(shape: &[i64], strides: &[i64], first_offset: i64) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![first_offset as usize], |outer, (&dim, &stride)| {
        outer
            .iter()
            .flat_map(|&base| (0..dim).map(move |i| (base as i64 + i * stride) as usize))
            .collect()
    })
}

fn make_random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

fn copy_parts(parts: RawParts<'_>) -> Tensor {
    unsafe { Tensor::from_raw_parts(parts, Access::ReadOnly, (), Always) }.unwrap()
}

#[test]
fn copy_matches_reference_for_any_layout_order_and_alignment() {
    let dtypes = [DType::UINT8, DType::FLOAT16, DType::FLOAT32, DType::INT64, DType::COMPLEX128];
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let (shape, strides, first_offset, extent) = make_random_layout(rng);
        let dtype = rng.choice(dtypes).unwrap();
        let order = rng.choice([ByteOrder::Little, ByteOrder::Big]).unwrap();
        // A nonzero `gap` simulates a field of a structured array.
        let (width, gap, shift) = (dtype.bits() / 8, usize::from(rng.u8(..5) == 0), rng.usize(..8));
        let pitch = width + gap;
        let memory = &make_random_bytes(rng, shift + extent as usize * pitch)[shift..];
        let byte_strides: Vec<i64> = strides.iter().map(|stride| stride * pitch as i64).collect();
        let data = memory.as_ptr().wrapping_add(first_offset as usize * pitch).cast();
        let parts = RawParts::new(data, dtype, &shape).byte_order(order);
        let tensor = copy_parts(if gap == 0 {
            parts.strides(&strides)
        } else {
            parts.byte_strides(&byte_strides)
        });
        let mut expected = Vec::<u8>::new();
        compute_offsets(&shape, &strides, first_offset)
            .iter()
            .for_each(|index| expected.extend(&memory[index * pitch..][..width]));
        let actual = tensor.to_bytes(order, IfNeeded).unwrap();
        assert!(
            actual.as_bytes().unwrap() == expected,
            "seed {seed}: {dtype} {shape:?} {strides:?}"
        );
    }
}

#[test]
fn copy_matches_reference_for_sub_byte_layouts() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (shape, strides, first_offset, extent) = make_random_layout(rng);
        let dtype = rng.choice([DType::UINT4, DType::UINT2, DType::FLOAT6_E3M2FN]).unwrap();
        let padded = rng.bool();
        let step = if padded { 8 } else { dtype.bits() };
        // The first element must start on a byte boundary.
        let leading_count = (first_offset as usize).next_multiple_of(8) - first_offset as usize;
        let memory = make_random_bytes(rng, ((leading_count + extent as usize) * step).div_ceil(8));
        let data =
            memory.as_ptr().wrapping_add((leading_count + first_offset as usize) * step / 8).cast();
        let tensor =
            copy_parts(RawParts::new(data, dtype, &shape).strides(&strides).padded(padded));
        let bit = |index: usize| memory[index / 8] >> (index % 8) & 1;
        let element = |index: &usize| {
            (0..dtype.bits()).map(|i| bit((leading_count + index) * step + i) << i).sum()
        };
        let expected: Vec<u8> =
            compute_offsets(&shape, &strides, first_offset).iter().map(element).collect();
        assert!(tensor.unpack(IfNeeded).unwrap().as_bytes().unwrap() == expected, "seed {seed}");
    }
}

#[test]
fn deep_copy_matches_reference_across_tiles_and_threads() {
    fn check_permutation<T: Element + PartialEq>(
        shape: &[i64],
        axes: &[usize],
        make_element: fn(usize) -> T,
    ) {
        let len = shape.iter().product::<i64>() as usize;
        let view = Tensor::from_vec((0..len).map(make_element).collect(), shape)
            .unwrap()
            .permute(axes)
            .unwrap();
        let expected: Vec<T> = compute_offsets(view.shape(), view.strides(), 0)
            .into_iter()
            .map(make_element)
            .collect();
        assert!(
            view.deep_copy().unwrap().as_slice::<T>().unwrap() == expected,
            "{shape:?} {axes:?}"
        );
    }
    check_permutation(&[1031, 1033], &[1, 0], |i| i as u32);
    check_permutation(&[2, 3, 301, 307], &[0, 2, 3, 1], |i| i as u64);
    check_permutation(&[2, 301, 307, 3], &[0, 3, 1, 2], |i| i as u64);
    check_permutation(&[531, 547], &[1, 0], |i| (i % 251) as u8);
    check_permutation(&[531, 547], &[1, 0], |i| i as u16);
    check_permutation(&[3, 700, 5], &[0, 2, 1], |i| i as u16);
    for channels in 2..=5 {
        check_permutation(&[channels, 1001], &[1, 0], |i| (i % 251) as u8);
        check_permutation(&[channels, 1001], &[1, 0], |i| i as u32);
        check_permutation(&[1001, channels], &[1, 0], |i| (i % 251) as u8);
        check_permutation(&[1001, channels], &[1, 0], |i| i as u16);
        check_permutation(&[1001, channels], &[1, 0], |i| i as u32);
    }
}
