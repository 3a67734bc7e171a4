//! Lookups by name in a message.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

use crate::proto::{AttributeProto, GraphProto, NodeProto, StringStringEntryProto, Text};

/// Decodes an optional `string` field as UTF-8. An absent field is empty.
pub(crate) fn to_str_lossy(text: &Option<Text>) -> Cow<'_, str> {
    text.as_ref().map_or("".into(), Text::to_str_lossy)
}

/// Converts `metadata_props` to a map. The last entry of a key takes precedence.
pub(crate) fn collect_metadata(entries: &[StringStringEntryProto]) -> BTreeMap<String, String> {
    let to_string = |text| to_str_lossy(text).into_owned();
    entries.iter().map(|entry| (to_string(&entry.key), to_string(&entry.value))).collect()
}

impl NodeProto {
    /// Returns the attribute `name`. Like ONNX Runtime, this uses the last of several.
    ///
    /// ```
    /// use dlferry::proto::{AttributeProto, NodeProto};
    ///
    /// let node = NodeProto::new("Softmax", ["x"], ["y"]).with(AttributeProto::int("axis", 1));
    /// assert_eq!(node.attribute("axis").and_then(|axis| axis.i), Some(1));
    /// assert!(node.attribute("alpha").is_none());
    /// ```
    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.attribute.iter().rfind(|attribute| {
            attribute.name.as_ref().is_some_and(|attribute_name| attribute_name == name)
        })
    }
}

impl GraphProto {
    /// Returns the node of this graph that outputs `value`, or `None` for an input, an initializer
    /// or a value of another graph. Each call scans all nodes, so use
    /// [`producers`](Self::producers) for many lookups.
    pub fn producer(&self, value: impl AsRef<[u8]>) -> Option<&NodeProto> {
        self.iter_node_outputs().find(|(name, _)| *name == value.as_ref()).map(|(_, node)| node)
    }

    /// Maps the name of each node output to its [`producer`](Self::producer).
    pub fn producers(&self) -> HashMap<&[u8], &NodeProto> {
        self.iter_node_outputs().rev().collect()
    }

    /// Yields each node output with its node, except omitted outputs, whose names are empty.
    fn iter_node_outputs(&self) -> impl DoubleEndedIterator<Item = (&[u8], &NodeProto)> {
        let outputs =
            self.node.iter().flat_map(|node| node.output.iter().map(move |name| (&**name, node)));
        outputs.filter(|(name, _)| !name.is_empty())
    }
}
