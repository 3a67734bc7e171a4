//! `Serialize` implementations of the reports. They define the command's `--json` output.

use std::path::Path;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value as Json, json};

use crate::{Comparison, Difference, Report};

/// Serializes as the output of `dlferry fold --json`.
impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let operators = self.operators().map(|(name, before, after)| {
            (name.to_owned(), json!({"before": before, "after": after}))
        });
        let left = self.left().iter().map(|node| {
            json!({
                "name": node.name(),
                "op_type": node.op_type(),
                "reason": node.reason().to_string(),
                "message": node.message(),
            })
        });
        let fused = self.fused().iter().map(|node| {
            json!({
                "name": node.name(),
                "op_type": node.op_type(),
                "target_name": node.target_name(),
                "target_op_type": node.target_op_type(),
            })
        });
        json!({
            "nodes_before": self.nodes_before(),
            "nodes_after": self.nodes_after(),
            "bytes_before": self.bytes_before(),
            "bytes_after": self.bytes_after(),
            "operators": operators.collect::<Map<_, _>>(),
            "left": left.collect::<Json>(),
            "fused": fused.collect::<Json>(),
            "rewrites": self.rewrites().map(|(name, count)| (name.into(), count.into())).collect::<Map<_, _>>(),
            "overridable_initializers": self.overridable_initializers(),
            "checked_samples": self.checked_samples(),
            "warnings": self.warnings(),
            "checked": self.checked(),
            "largest_difference": self.largest_difference(),
            "data_file": self.data_file().map(Path::to_string_lossy),
        })
        .serialize(serializer)
    }
}

/// Serializes as the output of `dlferry diff --json`. An infinite difference becomes null.
impl Serialize for Comparison {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let operators = self.operators().map(|(name, first, second)| {
            (name.to_owned(), json!({"first": first, "second": second}))
        });
        let changes = self.changes().iter().map(|change| {
            let object = json!({
                "part": change.part().to_string(),
                "name": change.name(),
                "first": change.first(),
                "second": change.second(),
            });
            add_difference(object, change.difference())
        });
        let serialize_entry = |(name, difference): (&str, &Difference)| {
            add_difference(json!({"name": name}), Some(difference))
        };
        let node = self.first_differing_node().map(|node| {
            let object =
                json!({"name": node.name(), "op_type": node.op_type(), "output": node.output()});
            add_difference(object, Some(node.difference()))
        });
        json!({
            "matches": self.matches(),
            "operators": operators.collect::<Map<_, _>>(),
            "changes": changes.collect::<Json>(),
            "checked": self.checked(),
            "outputs": self.outputs().map(serialize_entry).collect::<Json>(),
            "tensors": self.tensors().map(serialize_entry).collect::<Json>(),
            "largest_difference": self.largest_difference(),
            "cosine_similarity": self.cosine_similarity(),
            "first_differing_node": node,
            "warnings": self.warnings(),
        })
        .serialize(serializer)
    }
}

/// Adds the keys `largest_difference`, `cosine_similarity` and `mismatch` to `object`. All are null
/// for `None`.
fn add_difference(mut object: Json, difference: Option<&Difference>) -> Json {
    object["largest_difference"] = difference.map(Difference::largest).into();
    object["cosine_similarity"] = difference.and_then(Difference::cosine_similarity).into();
    object["mismatch"] = difference.and_then(Difference::mismatch).into();
    object
}
