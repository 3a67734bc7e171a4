use std::{fs, path::Path};

use dlferry::*;
use dlferry_support::{assert_fails, models::*, run_oracle};

use crate::*;

fn read_op_types(path: &Path) -> Vec<String> {
    let model = Model::open(path).unwrap();
    let nodes = &model.proto().graph.as_ref().unwrap().node;
    nodes.iter().map(|node| node.op_type.as_ref().unwrap().to_string()).collect()
}

#[test]
fn save_optimized_reflects_optimization_level() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("saved.onnx");
    let save_and_read_op_types = |options: SessionOptions| {
        make_session_with(make_example_model(), options.save_optimized(&path)).unwrap();
        read_op_types(&path)
    };
    let read_op_types_at_level = |level: &str| {
        save_and_read_op_types(SessionOptions::new().optimization(level.parse().unwrap()))
    };
    assert_eq!(read_op_types_at_level("none"), ["Transpose", "MatMul", "Add", "Relu"]);
    assert_eq!(read_op_types_at_level(" Basic"), ["Gemm", "Relu"]);
    assert_eq!(
        [read_op_types_at_level("extended"), read_op_types_at_level("all")],
        [["FusedGemm"]; 2]
    );
    let key = "optimization.disable_specified_optimizers";
    assert_eq!(
        save_and_read_op_types(SessionOptions::new().config(key, "GemmActivationFusion")),
        ["Gemm", "Relu"]
    );
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn optimization_level_rejects_unknown_name() {
    assert_fails("most".parse::<OptimizationLevel>(), ErrorKind::InvalidArgument, &["extended"]);
}

#[test]
fn save_optimized_output_is_independent_of_source_files() {
    let (source_directory, output_directory) =
        (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (path, saved) =
        (source_directory.path().join("m.onnx"), output_directory.path().join("saved.onnx"));
    let external = SaveOptions::new().external_data(ExternalData::Always);
    Model::new(make_add_model(5.0)).save(&path, external).unwrap();
    load_runtime();
    for target in [&path, &saved] {
        let session = Session::open(&path, &SessionOptions::new().save_optimized(target));
        assert_eq!(run_and_get_last(&session.unwrap()), 5.0);
    }
    drop(source_directory);
    assert_eq!(run_and_get_last(&Session::open(&saved, &SessionOptions::new()).unwrap()), 5.0);
    assert!(output_directory.path().join("saved.onnx.data").exists());
}

#[test]
fn save_optimized_rejects_missing_directory() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("missing/m.onnx");
    let result =
        make_session_with(make_add_model(5.0), SessionOptions::new().save_optimized(&path));
    assert_fails(result, ErrorKind::Io(std::io::ErrorKind::NotFound), &["m.onnx"]);
}

#[test]
fn profile_and_save_optimized_reject_conflicting_paths() {
    load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let to_path = |name: &str| directory.path().join(name);
    let external = SaveOptions::new().external_data(ExternalData::Always);
    Model::new(make_add_model(5.0)).save(to_path("m.onnx"), external).unwrap();
    fs::copy(to_path("m.onnx"), to_path("backup.onnx")).unwrap();
    let (open_session, new) =
        (|options| Session::open(to_path("backup.onnx"), &options), SessionOptions::new);
    for (options, fragment) in [
        (new().profile(to_path("m.onnx.data")), "contains the model's weights"),
        (new().save_optimized(to_path("./m.onnx.data")), "contains the model's weights"),
        (new().save_optimized(to_path("both")).profile(to_path("both")), "would replace the model"),
        (
            new().save_optimized(to_path("backup.onnx")).config("session.save_model_format", "ORT"),
            "would replace the model with another format",
        ),
    ] {
        assert_fails(open_session(options), ErrorKind::InvalidArgument, &[fragment]);
    }
    fs::create_dir(to_path("directory.ort")).unwrap();
    let result = open_session(new().save_optimized(to_path("directory.ort")));
    assert_fails(result, ErrorKind::InvalidArgument, &["not a regular file"]);
    open_session(new().save_optimized(to_path("m.onnx"))).unwrap();
    assert_eq!(run_and_get_last(&open_session(new()).unwrap()), 5.0);
}

#[test]
fn config_rejects_file_keys_that_name_the_model_or_its_data() {
    load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let external = SaveOptions::new().external_data(ExternalData::Always);
    Model::new(make_add_model(5.0)).save(&path, external).unwrap();
    let (model_path, data_path) = (path.to_str().unwrap(), &*format!("{}.data", path.display()));
    for (key, value, fragment) in [
        ("session.optimized_model_filepath", data_path, "weights"),
        ("session.optimized_model_external_initializers_file_name", "m.onnx.data", "weights"),
        ("session.collect_node_memory_stats_to_file", "m.onnx", "would replace the model"),
        ("session.node_partition_config_file", data_path, "weights"),
        ("ep.context_file_path", model_path, "would replace the model"),
        ("ep.context_model_external_initializers_file_name", "m.onnx.data", "weights"),
    ] {
        let result = Session::open(&path, &SessionOptions::new().config(key, value));
        assert_fails(result, ErrorKind::InvalidArgument, &[fragment]);
    }
    assert_eq!(run_and_get_last(&Session::open(&path, &SessionOptions::new()).unwrap()), 5.0);
}

#[cfg(unix)]
#[test]
fn profile_rejects_hard_links_to_the_model_or_its_data() {
    load_runtime();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let external = SaveOptions::new().external_data(ExternalData::Always);
    Model::new(make_add_model(5.0)).save(&path, external).unwrap();
    for (name, fragment) in [("m.onnx", "would replace the model"), ("m.onnx.data", "weights")] {
        let link = directory.path().join(format!("{name}.json"));
        fs::hard_link(directory.path().join(name), &link).unwrap();
        let result = Session::open(&path, &SessionOptions::new().profile(link));
        assert_fails(result, ErrorKind::InvalidArgument, &[fragment]);
    }
}

#[test]
fn config_does_not_profile_if_enable_profiling_is_false() {
    let options = SessionOptions::new().config("session.enable_profiling", "false");
    let result = make_session_with(make_negate_model(), options).unwrap().end_profiling();
    assert_fails(result, ErrorKind::InvalidArgument, &["not profiling"]);
}

#[test]
fn config_rejects_invalid_thread_counts_and_levels() {
    load_runtime();
    for (key, value, fragment) in [
        ("session.intra_op_num_threads", "1025", "1024"),
        ("session.intra_op_num_threads", "-1", "1024"),
        ("session.inter_op_num_threads", "+1025", "1024"),
        ("session.external_data_loader.threads", "1025", "1024"),
        ("session.graph_optimization_level", "most", "enable_basic"),
    ] {
        let result = Session::from_model(
            &Model::new(make_negate_model()),
            &SessionOptions::new().config(key, value),
        );
        assert_fails(result, ErrorKind::InvalidArgument, &[value, fragment]);
    }
}

#[test]
fn config_keys_set_equivalent_options() {
    let directory = tempfile::tempdir().unwrap();
    let (path, prefix) = (directory.path().join("saved.onnx"), directory.path().join("trace"));
    let options = SessionOptions::new()
        .config("session.graph_optimization_level", "enable_basic")
        .config("session.optimized_model_filepath", path.to_str().unwrap())
        .config("session.enable_profiling", prefix.to_str().unwrap());
    let profile =
        make_session_with(make_example_model(), options).unwrap().end_profiling().unwrap();
    assert_eq!(read_op_types(&path), ["Gemm", "Relu"]);
    assert!(profile.is_file() && profile.to_str().unwrap().starts_with(prefix.to_str().unwrap()));
}

#[test]
fn profile_records_every_node_execution() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("profile.json");
    let count_add_events = || {
        let events: Vec<serde_json::Value> =
            serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        events.iter().filter(|event| event["args"]["op_name"] == "Add").count()
    };
    let open_with_profiling =
        || make_session_with(make_add_model(5.0), SessionOptions::new().profile(&path));
    let session = open_with_profiling().unwrap();
    assert_eq!([run_and_get_last(&session), run_and_get_last(&session)], [5.0; 2]);
    assert_eq!((session.end_profiling().unwrap(), count_add_events()), (path.clone(), 2));
    assert_fails(session.end_profiling(), ErrorKind::InvalidArgument, &["not profiling"]);
    run_and_get_last(&open_with_profiling().unwrap());
    assert_eq!((count_add_events(), directory.path().read_dir().unwrap().count()), (1, 1));
}

#[test]
fn profile_rejects_model_path() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("profile.json");
    load_runtime();
    Model::new(make_add_model(5.0)).save(&path, SaveOptions::new()).unwrap();
    let result = Session::open(&path, &SessionOptions::new().profile(&path));
    assert_fails(result, ErrorKind::InvalidArgument, &["would replace the model"]);
}

#[test]
fn profile_rejects_missing_directory() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("profile.json");
    drop(directory);
    let result = make_session_with(make_add_model(5.0), SessionOptions::new().profile(&path));
    assert_fails(result, ErrorKind::Io(std::io::ErrorKind::NotFound), &["profile.json"]);
}

#[test]
fn metadata_matches_onnx() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    run_oracle("models", "write_model_with_metadata", &[&path]);
    load_runtime();
    let metadata = Session::open(path, &SessionOptions::new()).unwrap().metadata().unwrap();
    let ModelMetadata { producer_name, domain, description, graph_name, graph_description, .. } =
        &metadata;
    assert_eq!(
        [producer_name, domain, description, graph_name, graph_description],
        ["maker", "org.example", "of the model", "main", "of the graph"]
    );
    assert_eq!(metadata.version, Some(7));
    let custom = [("empty", ""), ("größe", "XL")].map(|(key, value)| (key.into(), value.into()));
    assert_eq!(metadata.custom, custom.into());
    assert_eq!(make_session(make_negate_model()).metadata().unwrap().version, None);
}

#[test]
fn provider_selection_uses_available_providers_in_order() {
    const CPU: &str = "CPUExecutionProvider";
    const AZURE: &str = "AzureExecutionProvider";
    let open_with_providers = |names: &[&str]| {
        let options =
            names.iter().fold(SessionOptions::new(), |options, name| options.provider(name));
        make_session_with(make_add_model(5.0), options)
    };
    for (names, expected_providers, warnings) in [
        (&[][..], &[CPU][..], 0),
        (&["azure"], &[AZURE, CPU], 0),
        (&["cpu", "azure", "CPU"], &[CPU, AZURE], 0),
        (&["tensorrt", "cuda", "cpu"], &[CPU], 2),
        (&["cpu", "cuda"], &[CPU], 1),
    ] {
        let session = open_with_providers(names).unwrap();
        assert_eq!(session.providers(), expected_providers);
        assert_eq!((run_and_get_last(&session), session.warnings().len()), (5.0, warnings));
        assert!(session.warnings().last().is_none_or(|text| text.contains("\"cuda\"")));
    }
    assert_fails(
        open_with_providers(&["tensorrt", "cuda"]),
        ErrorKind::Unsupported,
        &["\"tensorrt\""],
    );
}

#[test]
fn provider_with_invalid_options_is_skipped() {
    let make_invalid_options = || SessionOptions::new().provider_with("azure", [("key", "")]);
    assert_fails(
        make_session_with(make_negate_model(), make_invalid_options()),
        ErrorKind::Runtime,
        &["AzureExecutionProvider"],
    );
    let session =
        make_session_with(make_negate_model(), make_invalid_options().provider("cpu")).unwrap();
    assert_eq!(session.providers(), ["CPUExecutionProvider"]);
    assert!(session.warnings()[0].contains("AzureExecutionProvider"));
}
