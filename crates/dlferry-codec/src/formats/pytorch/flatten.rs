//! Converts the objects of a pickle to tensors and metadata under dotted names.
//!
//! A container with a tensor in it is expanded, with its keys or indices as name components. Any
//! other value becomes one metadata entry: a string verbatim, and the rest as JSON text.

use dlferry_bridge::{Error, Result, bail, error};
use serde_json::json;

use super::{
    Storages,
    globals::Global,
    pickle::{Object, ObjectId, Pickle},
    tensor::StorageView,
};
use crate::formats::contents::{Contents, Item};

/// The limit on nested containers, which also stops a cycle.
const MAX_DEPTH: usize = 64;
/// The limit on the size of all names and metadata, as a multiple of the pickle's size. Shared
/// containers could otherwise expand exponentially.
const MAX_EXPANSION: usize = 64;
/// The approximate size of an entry in memory, without its text.
const ENTRY_BYTES: usize = 128;

/// The meaning of an object.
enum Node<'a> {
    /// JSON text.
    Literal(String),
    Text(String),
    List(&'a [ObjectId]),
    /// Slices of alternating keys and values.
    Dict([&'a [ObjectId]; 2]),
    /// A rebuild function and its arguments.
    Tensor(Global, &'a [ObjectId]),
    /// A wrapper that is equivalent to another object.
    Alias(ObjectId),
}

struct Flattener<'a> {
    objects: &'a [Object<'a>],
    storages: &'a Storages,
    /// For each object, the cached result of `contains_tensor`.
    has_tensor: Vec<Option<bool>>,
    remaining_bytes: usize,
    contents: Contents,
}

pub(super) fn flatten_pickle(pickle: &Pickle<'_>, storages: &Storages) -> Result<Contents> {
    let mut flattener = Flattener {
        objects: &pickle.objects,
        storages,
        has_tensor: vec![None; pickle.objects.len()],
        remaining_bytes: pickle.len.saturating_mul(MAX_EXPANSION).clamp(1 << 24, 1 << 30),
        contents: Contents::default(),
    };
    flattener.add_object("", pickle.root, 0)?;
    Ok(flattener.contents)
}

fn join_name(prefix: &str, key: &str) -> String {
    if prefix.is_empty() { key.into() } else { format!("{prefix}.{key}") }
}

fn iter_entries(slices: [&[ObjectId]; 2]) -> impl Iterator<Item = [ObjectId; 2]> {
    slices.into_iter().flat_map(|slice| slice.as_chunks().0.iter().copied())
}

impl<'a> Flattener<'a> {
    /// Returns the meaning of the object `id`, and the object that contains its attributes.
    fn resolve_object(
        &mut self,
        id: ObjectId,
        depth: usize,
    ) -> Result<(Node<'a>, Option<ObjectId>)> {
        if depth > MAX_DEPTH {
            bail!(Limit, "containers are cyclic, or nested more than {MAX_DEPTH} deep");
        }
        let objects = self.objects;
        let (node, attributes) = match &objects[id] {
            Object::Int(value) => (Node::Literal(value.to_string()), None),
            Object::Literal(text) => (Node::Literal(text.to_string()), None),
            Object::Text(text) => (Node::Text(text.to_string()), None),
            Object::List(items) => (Node::List(items), None),
            Object::Dict(entries) => (Node::Dict([entries, &[]]), None),
            Object::Global(Global::DType(_), name) => (Node::Text(format!("torch.{name}")), None),
            Object::Global(_, name) => return Err(make_object_error(name)),
            Object::PersistentId(_) => return Err(make_object_error("Storage")),
            Object::Call(call) => {
                let Object::List(arguments) = &objects[call.arguments] else {
                    bail!(Malformed, "expected a tuple of arguments for {:?}", call.function);
                };
                let (node, attributes) =
                    self.resolve_call(call.function, arguments, &call.entries)?;
                (node, attributes.or(call.state))
            }
        };
        let text_len =
            if let Node::Literal(text) | Node::Text(text) = &node { text.len() } else { 0 };
        self.reserve_bytes(text_len + 1)?;
        Ok((node, attributes))
    }

    fn resolve_call(
        &self,
        function: Global,
        arguments: &'a [ObjectId],
        entries: &'a [ObjectId],
    ) -> Result<(Node<'a>, Option<ObjectId>)> {
        let objects = self.objects;
        let get_argument = |index: usize| arguments.get(index).map(|id| &objects[*id]);
        let attributes = arguments.get(3).copied();
        let node = match (function, [0, 1, 2].map(get_argument)) {
            (Global::Mapping, [None, ..]) => Node::Dict([&[], entries]),
            (Global::Mapping, [Some(Object::Dict(initial)), ..]) => Node::Dict([initial, entries]),
            // Only empty bytes are pickled without an argument.
            (Global::Wrapper, [None, ..]) => Node::Text(String::new()),
            (Global::Wrapper | Global::RebuildOnDevice, [Some(_), ..]) => Node::Alias(arguments[0]),
            (Global::Tuple, _) => Node::List(arguments),
            (Global::Device, [Some(Object::Text(kind)), Some(Object::Int(index)), _]) => {
                Node::Text(format!("{kind}:{index}"))
            }
            (Global::Device, [Some(_), ..]) => Node::Alias(arguments[0]),
            (Global::RebuildTensor | Global::RebuildTensorWithDType, _) => {
                Node::Tensor(function, arguments)
            }
            (Global::RebuildParameter, [Some(_), ..]) => {
                return Ok((Node::Alias(arguments[0]), attributes));
            }
            (
                Global::RebuildWithAttributes,
                [Some(Object::Global(function, _)), _, Some(Object::List(arguments))],
            ) => return Ok((Node::Tensor(*function, arguments), attributes)),
            _ => bail!(Malformed, "the pickle calls {function:?} with unexpected arguments"),
        };
        Ok((node, None))
    }

    fn reserve_bytes(&mut self, len: usize) -> Result<()> {
        self.remaining_bytes = self.remaining_bytes.checked_sub(len).ok_or_else(|| {
            error!(
                Limit,
                "the names and metadata exceed the limit of {MAX_EXPANSION} times the pickle's \
                 size, or of 1 GiB"
            )
        })?;
        Ok(())
    }

    /// Returns true if the object `id` is or contains a tensor, or has attributes.
    fn contains_tensor(&mut self, id: ObjectId, depth: usize) -> Result<bool> {
        if let Some(has_tensor) = self.has_tensor[id] {
            return Ok(has_tensor);
        }
        let (node, attributes) = self.resolve_object(id, depth)?;
        let mut has_tensor = attributes.is_some() || matches!(node, Node::Tensor(..));
        let children = match node {
            Node::List(items) => items.to_vec(),
            Node::Dict(slices) => slices.concat(),
            Node::Alias(target) => vec![target],
            _ => Vec::new(),
        };
        self.reserve_bytes(children.len())?;
        for child in children {
            has_tensor = has_tensor || self.contains_tensor(child, depth + 1)?;
        }
        self.has_tensor[id] = Some(has_tensor);
        Ok(has_tensor)
    }

    /// Adds the object `id` under `name`. The root is expanded even if it contains no tensor.
    fn add_object(&mut self, name: &str, id: ObjectId, depth: usize) -> Result<()> {
        self.reserve_bytes(ENTRY_BYTES + name.len())?;
        let add_context = |error: Error| error.context(format_args!("entry {name:?}"));
        let is_expanded = depth == 0 || self.contains_tensor(id, depth).map_err(add_context)?;
        let (node, attributes) = self.resolve_object(id, depth).map_err(add_context)?;
        match node {
            Node::Tensor(function, arguments) => {
                let view =
                    StorageView::from_arguments(function, arguments, self.objects, self.storages);
                self.contents.items.push(Item::new(name, view.map_err(add_context)?));
            }
            Node::Alias(target) => self.add_object(name, target, depth + 1)?,
            Node::List(items) if is_expanded => {
                for (index, item) in items.iter().enumerate() {
                    self.add_object(&join_name(name, &index.to_string()), *item, depth + 1)?;
                }
            }
            Node::Dict(slices) if is_expanded => self.add_entries(name, slices, None, depth)?,
            _ => {
                let text = self.format_text(id, depth).map_err(add_context)?;
                if self.contents.metadata.insert(name.into(), text).is_some() {
                    bail!(Name, "several entries are named {name:?}: expected unique names");
                }
            }
        }
        attributes.map_or(Ok(()), |attributes| self.add_attributes(name, attributes, depth + 1))
    }

    /// Adds the attributes of the tensor or dict `name`, except a state dict's module versions.
    fn add_attributes(&mut self, name: &str, id: ObjectId, depth: usize) -> Result<()> {
        match self.resolve_object(id, depth)?.0 {
            Node::Dict(slices) => self.add_entries(name, slices, Some("_metadata"), depth),
            _ => self.add_object(&join_name(name, "__state__"), id, depth),
        }
    }

    fn add_entries(
        &mut self,
        name: &str,
        slices: [&[ObjectId]; 2],
        skipped_key: Option<&str>,
        depth: usize,
    ) -> Result<()> {
        for [key, value] in iter_entries(slices) {
            let key = self.format_text(key, depth + 1)?;
            if Some(&*key) != skipped_key {
                self.add_object(&join_name(name, &key), value, depth + 1)?;
            }
        }
        Ok(())
    }

    /// Returns a string verbatim, and any other object as JSON text.
    fn format_text(&mut self, id: ObjectId, depth: usize) -> Result<String> {
        match self.resolve_object(id, depth)?.0 {
            Node::Text(text) => Ok(text),
            _ => self.format_json(id, depth),
        }
    }

    fn format_json(&mut self, id: ObjectId, depth: usize) -> Result<String> {
        let mut parts = Vec::new();
        let text = match self.resolve_object(id, depth)?.0 {
            Node::Literal(text) => return Ok(text),
            Node::Text(text) => json!(text).to_string(),
            Node::Alias(target) => return self.format_json(target, depth + 1),
            Node::List(items) => {
                for item in items {
                    parts.push(self.format_json(*item, depth + 1)?);
                }
                format!("[{}]", parts.join(", "))
            }
            Node::Dict(slices) => {
                for [key, value] in iter_entries(slices) {
                    let key = json!(self.format_text(key, depth + 1)?);
                    parts.push(format!("{key}: {}", self.format_json(value, depth + 1)?));
                }
                format!("{{{}}}", parts.join(", "))
            }
            Node::Tensor(..) => bail!(Unsupported, "expected a plain dict key, found a tensor"),
        };
        // Each level is counted, because escaping a key that is itself JSON can double its length.
        self.reserve_bytes(text.len())?;
        Ok(text)
    }
}

fn make_object_error(name: &str) -> Error {
    error!(Unsupported, "expected a tensor, number, string or container, found the object {name:?}")
}
