//! The names and types of a session's inputs and outputs.
//!
//! A [`Signature`] is read once, when its session is created. A run refers to each input and output
//! by index, and passes the stored C strings to ONNX Runtime.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, HashMap},
    ffi::{CStr, CString},
};

use dlferry_bridge::{Error, Result, ValueInfo, ValueType, error};
use dlferry_codec::proto::Text;

use crate::{
    api::{call, create, get, get_default_allocator, sys},
    session::{
        aliasing::{Aliasing, InPlaceUpdate},
        zip_map::ZipMap,
    },
    value::types,
};

pub(crate) struct Signature {
    /// The graph's inputs, then the initializers that an input may override.
    pub inputs: IoList,
    /// The number of leading entries of `inputs` that are graph inputs.
    pub graph_input_count: usize,
    pub outputs: IoList,
    /// For each input, its update in place if it has one, with output indices.
    pub in_place: Vec<Option<InPlaceUpdate<usize>>>,
    /// For each input, whether a kernel may write to it.
    pub overwritten: Vec<bool>,
    /// The outputs that ONNX Runtime returns as the scores of a ZipMap, by their first index.
    pub zip_maps: BTreeMap<usize, ZipMap>,
}

/// A session's inputs, or its outputs.
pub(crate) struct IoList {
    pub infos: Vec<ValueInfo>,
    pub c_names: Vec<CString>,
    /// For each entry, the first index with the same name. A graph may list an output several
    /// times.
    pub first: Vec<usize>,
    indices_by_name: HashMap<String, usize>,
    /// Either `input` or `output`, for messages.
    role: &'static str,
}

/// Reads one list of names and types from a session.
macro_rules! read_io_list {
    ($session:expr, $count:ident, $name:ident, $type_info:ident) => {
        (0..get!($count($session))?)
            .map(|index| {
                let allocator = get_default_allocator()?;
                let raw_name = get!($name($session, index, allocator))?;
                let name = CStr::from_ptr(raw_name).to_owned();
                call!(AllocatorFree(allocator, raw_name.cast()))?;
                Ok((name, types::read_value_type(create!($type_info($session, index))?.ptr())?))
            })
            .collect::<Result<Vec<_>>>()?
    };
}

impl Signature {
    /// # Safety
    /// `session` must be valid.
    pub unsafe fn from_session(session: *const sys::OrtSession) -> Result<Self> {
        // SAFETY: every index is below its count, and each name is freed by its allocator.
        let (mut inputs, initializers, outputs) = unsafe {
            (
                read_io_list!(
                    session,
                    SessionGetInputCount,
                    SessionGetInputName,
                    SessionGetInputTypeInfo
                ),
                read_io_list!(
                    session,
                    SessionGetOverridableInitializerCount,
                    SessionGetOverridableInitializerName,
                    SessionGetOverridableInitializerTypeInfo
                ),
                read_io_list!(
                    session,
                    SessionGetOutputCount,
                    SessionGetOutputName,
                    SessionGetOutputTypeInfo
                ),
            )
        };
        let graph_input_count = inputs.len();
        inputs.extend(initializers);
        Ok(Self {
            in_place: vec![None; inputs.len()],
            overwritten: vec![false; inputs.len()],
            inputs: IoList::new("input", inputs),
            graph_input_count,
            zip_maps: BTreeMap::new(),
            outputs: IoList::new("output", outputs),
        })
    }

    /// Records the in-place outputs and overwritten inputs of `aliasing`.
    pub fn with_aliasing(mut self, aliasing: &Aliasing) -> Self {
        for (index, name) in self.inputs.c_names.iter().enumerate() {
            self.in_place[index] = aliasing.in_place.get(name.as_bytes()).and_then(|update| {
                update.try_map(|output| self.outputs.find_index(&output.to_str_lossy()))
            });
            self.overwritten[index] = aliasing.overwritten.contains(name.as_bytes());
        }
        self
    }

    /// Records the ZipMap nodes that were replaced, and restores the types of their outputs.
    pub fn with_zip_maps(mut self, mut zip_maps: HashMap<Text, ZipMap>) -> Self {
        let IoList { infos, c_names, first, .. } = &mut self.outputs;
        for (index, info) in infos.iter_mut().enumerate() {
            self.zip_maps.extend(zip_maps.remove(c_names[index].as_bytes()).map(|z| (index, z)));
            if let Some(zip_map) = self.zip_maps.get(&first[index]) {
                *info = ValueInfo::new(info.name(), zip_map.output_type.clone());
            }
        }
        self
    }

    /// Formats the names and types of the inputs and outputs for an error message.
    pub fn format_io(&self) -> String {
        let format_info = |info: &ValueInfo| format!("{:?}: {}", info.name(), info.value_type());
        let [inputs, outputs] = [&self.inputs, &self.outputs]
            .map(|list| list.infos.iter().map(format_info).collect::<Vec<_>>().join(", "));
        format!("({inputs}) -> ({outputs})")
    }

    pub fn has_same_io(&self, other: &Self) -> bool {
        self.graph_input_count == other.graph_input_count
            && self.inputs.infos == other.inputs.infos
            && self.outputs.infos == other.outputs.infos
    }
}

impl IoList {
    fn new(role: &'static str, io_list: Vec<(CString, ValueType)>) -> Self {
        let (infos, c_names): (Vec<_>, _) = io_list
            .into_iter()
            .map(|(name, declared)| (ValueInfo::new(name.to_string_lossy(), declared), name))
            .unzip();
        // The iterator is reversed, so that the map retains the first index of each name.
        let indices_by_name: HashMap<String, usize> = infos
            .iter()
            .enumerate()
            .rev()
            .map(|(index, info)| (info.name().to_owned(), index))
            .collect();
        let first = infos.iter().map(|info| indices_by_name[info.name()]).collect();
        Self { infos, c_names, first, indices_by_name, role }
    }

    /// Returns the first index of `name`.
    pub fn find_index(&self, name: &str) -> Option<usize> {
        self.indices_by_name.get(name).copied()
    }

    /// Returns the first index of `name`, or an error of kind `Name` if the model has no such name.
    #[inline]
    pub fn get_index(&self, name: &str) -> Result<usize> {
        self.get_index_with_hint(name, 0)
    }

    /// Looks `name` up as [`get_index`](Self::get_index) does, but tries `index_hint` first.
    /// Callers usually follow the graph's order, so the hint avoids most hash lookups.
    #[inline]
    pub fn get_index_with_hint(&self, name: &str, index_hint: usize) -> Result<usize> {
        if self.infos.get(index_hint).is_some_and(|info| info.name() == name) {
            return Ok(self.first[index_hint]);
        }
        self.find_index(name).ok_or_else(|| self.make_name_error(name))
    }

    fn make_name_error(&self, name: &str) -> Error {
        const MAX_LISTED_NAMES: usize = 20;
        let listed = self.infos.iter().take(MAX_LISTED_NAMES);
        let mut names: Vec<_> = listed.map(|info| format!("{:?}", info.name())).collect();
        if self.infos.len() > MAX_LISTED_NAMES {
            names.push("...".into());
        }
        let names = names.join(", ");
        error!(Name, "the model has no {} named {name:?}; the {0} names are [{names}]", self.role)
    }

    /// Prefixes `error` with the role and name of the entry at `index`.
    pub fn add_error_context(&self, index: usize, error: Error) -> Error {
        error.context(format_args!("{} {:?}", self.role, self.infos[index].name()))
    }
}
