use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use dlferry::*;
use dlferry_support::{load_runtime, models::*};
use tempfile::TempDir;

use crate::*;

struct Cache(TempDir);

impl Cache {
    fn new() -> Self {
        load_runtime();
        Self(tempfile::tempdir().unwrap())
    }

    fn get_directory(&self) -> PathBuf {
        self.0.path().join("new/cache")
    }

    fn make_options(&self) -> SessionOptions {
        SessionOptions::new().threads(1).cache(self.get_directory())
    }

    fn list_entries(&self) -> Vec<PathBuf> {
        let paths =
            self.get_directory().read_dir().into_iter().flatten().map(|item| item.unwrap().path());
        paths.filter(|path| path.is_dir()).collect()
    }

    /// Returns the path and modification time of each file in the cache's only entry.
    fn list_files(&self) -> Vec<(PathBuf, SystemTime)> {
        let [entry] = &self.list_entries()[..] else { panic!("{:?}", self.list_entries()) };
        let mut paths: Vec<_> =
            entry.read_dir().unwrap().map(|item| item.unwrap().path()).collect();
        paths.sort_by_key(|path| path.extension().map(ToOwned::to_owned));
        paths.into_iter().map(|path| (path.clone(), get_modification_time(&path))).collect()
    }
}

fn get_modification_time(path: &Path) -> SystemTime {
    path.metadata().unwrap().modified().unwrap()
}

#[track_caller]
fn run_without_warnings(session: Result<Session>) -> f32 {
    let session = session.unwrap();
    assert_eq!(session.warnings(), [""; 0]);
    run_and_get_last(&session)
}

#[track_caller]
fn run_expecting_warning(session: Result<Session>, fragment: &str) -> f32 {
    let session = session.unwrap();
    assert!(
        session.warnings().iter().any(|text| text.contains(fragment)),
        "{:?}",
        session.warnings()
    );
    run_and_get_last(&session)
}

#[test]
fn cache_maps_one_entry_for_path_bytes_and_model() {
    let (cache, model) = (Cache::new(), Model::new(make_add_model(5.0)));
    let path = cache.0.path().join("m.onnx");
    model.save(&path, SaveOptions::new()).unwrap();
    assert_eq!(run_without_warnings(Session::open(&path, &cache.make_options())), 5.0);
    let written_files = cache.list_files();
    assert_eq!(
        run_without_warnings(Session::from_bytes(
            &model.to_bytes().unwrap(),
            &cache.make_options()
        )),
        5.0
    );
    let session = Session::from_model(&model, &cache.make_options()).unwrap();
    assert_eq!(cache.list_files(), written_files);
    let data = written_files[1].0.to_str().unwrap();
    assert!(
        data.ends_with(".data") && fs::read_to_string("/proc/self/maps").unwrap().contains(data)
    );
    fs::remove_dir_all(cache.get_directory()).unwrap();
    assert_eq!(run_and_get_last(&session), 5.0);
}

#[test]
fn cache_detects_change_with_same_size_and_modification_time() {
    for (external, name) in [(ExternalData::Never, "m.onnx"), (ExternalData::Always, "m.onnx.data")]
    {
        let cache = Cache::new();
        let (path, changed) = (cache.0.path().join("m.onnx"), cache.0.path().join(name));
        Model::new(make_add_model(5.0))
            .save(&path, SaveOptions::new().external_data(external))
            .unwrap();
        assert_eq!(run_without_warnings(Session::open(&path, &cache.make_options())), 5.0);
        let (mut bytes, time) = (fs::read(&changed).unwrap(), get_modification_time(&changed));
        let last = bytes.windows(4).rposition(|item| item == 5.0f32.to_le_bytes()).unwrap();
        bytes[last..last + 4].copy_from_slice(&6.0f32.to_le_bytes());
        fs::write(&changed, bytes).unwrap();
        fs::File::open(&changed).unwrap().set_modified(time).unwrap();
        assert_eq!(run_without_warnings(Session::open(&path, &cache.make_options())), 6.0);
    }
}

#[test]
fn cache_key_includes_options_that_affect_the_graph() {
    let cache = Cache::new();
    let op = CustomOp::new("demo", "Unused", |_| Ok(())).output(DType::FLOAT32);
    let variants = [
        cache.make_options(),
        cache.make_options().optimization(OptimizationLevel::Basic),
        cache.make_options().config("session.disable_prepacking", "1"),
        cache.make_options().op(op),
    ];
    for options in [&variants[..], &variants[..]].concat() {
        assert_eq!(run_without_warnings(make_session_with(make_add_model(5.0), options)), 5.0);
    }
    assert_eq!(cache.list_entries().len(), variants.len());
}

#[test]
fn cache_rebuilds_corrupt_entry_with_warning() {
    let flip_bit = |path: &Path| {
        let mut bytes = fs::read(path).unwrap();
        let last = bytes.len() - 2;
        bytes[last] ^= 1;
        fs::write(path, bytes).unwrap();
    };
    let corruptions: [&dyn Fn(&Path); 3] =
        [&flip_bit, &|path| fs::write(path, "").unwrap(), &|path| fs::remove_file(path).unwrap()];
    let cache = Cache::new();
    let open_session = || make_session_with(make_add_model(5.0), cache.make_options());
    run_without_warnings(open_session());
    assert_eq!(cache.list_files().len(), 3);
    for (file, corrupt) in (0..3).flat_map(|file| corruptions.map(|corrupt| (file, corrupt))) {
        corrupt(&cache.list_files()[file].0);
        assert_eq!(run_expecting_warning(open_session(), "is unusable"), 5.0);
        assert_eq!(run_without_warnings(open_session()), 5.0);
    }

    let (entry, other) = (cache.list_entries().remove(0), Cache::new());
    run_without_warnings(make_session_with(make_add_model(6.0), other.make_options()));
    fs::remove_dir_all(&entry).unwrap();
    fs::rename(other.list_entries().remove(0), &entry).unwrap();
    fs::create_dir(entry.with_extension("draft-killed")).unwrap();
    assert_eq!(run_expecting_warning(open_session(), "is unusable"), 5.0);
    assert_eq!(cache.list_entries(), [entry]);
}

#[test]
fn unusable_cache_emits_warning() {
    let cache = Cache::new();
    let inferring_op = CustomOp::new("demo", "Unused", |_| Ok(())).infer(|_, _| Ok(Vec::new()));
    for (options, fragment) in [
        (cache.make_options().provider("azure"), "only CPU sessions"),
        (
            cache.make_options().op(inferring_op.output(DType::FLOAT32)),
            "demo.Unused has a shape inference",
        ),
        (
            cache.make_options().save_optimized(cache.0.path().join("saved.onnx")),
            "cannot be combined with `save_optimized`",
        ),
        (cache.make_options().cache(""), "empty path"),
        (cache.make_options().cache("~/cache"), "unexpanded `~`"),
    ] {
        assert_eq!(
            run_expecting_warning(make_session_with(make_add_model(5.0), options), fragment),
            5.0
        );
    }
    fs::write(cache.0.path().join("new"), "a regular file at the directory's path").unwrap();
    assert_eq!(
        run_expecting_warning(
            make_session_with(make_add_model(5.0), cache.make_options()),
            "new/cache"
        ),
        5.0
    );
}

#[cfg(unix)]
#[test]
fn cache_entry_is_private_if_any_model_file_is_private() {
    use std::os::unix::fs::PermissionsExt;

    let get_mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    for data_mode in [0o644, 0o600] {
        let cache = Cache::new();
        let path = cache.0.path().join("m.onnx");
        let external = SaveOptions::new().external_data(ExternalData::Always);
        let saved = Model::new(make_add_model(5.0)).save(&path, external).unwrap();
        for (file, mode) in [(&*path, 0o644), (saved.data_file().unwrap(), data_mode)] {
            fs::set_permissions(file, fs::Permissions::from_mode(mode)).unwrap();
        }
        run_without_warnings(Session::open(&path, &cache.make_options()));
        let expected = if data_mode == 0o600 { 0o700 } else { get_mode(&cache.get_directory()) };
        assert_eq!(get_mode(&cache.list_entries()[0]), expected);
    }
}

#[test]
fn concurrent_loads_write_one_cache_entry() {
    let cache = Cache::new();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                assert_eq!(
                    run_without_warnings(make_session_with(
                        make_add_model(5.0),
                        cache.make_options()
                    )),
                    5.0
                )
            });
        }
    });
    assert_eq!(cache.list_entries().len(), 1);
}

#[test]
fn optimized_model_reloads_despite_invalid_onnx_runtime_output() {
    for (model, expected) in
        [(make_split_model(), 0.0), (make_branch_add_model(&make_vector(&[5.0; 1024])), 5.0)]
    {
        let cache = Cache::new();
        for _ in 0..2 {
            assert_eq!(
                run_without_warnings(make_session_with(model.clone(), cache.make_options())),
                expected
            );
        }
        let path = cache.0.path().join("saved.onnx");
        run_without_warnings(make_session_with(model, SessionOptions::new().save_optimized(&path)));
        assert_eq!(run_without_warnings(Session::open(&path, &SessionOptions::new())), expected);
    }
}

#[test]
fn cached_session_keeps_metadata() {
    let (cache, mut model) = (Cache::new(), make_add_model(5.0));
    model.metadata_props.push(StringStringEntryProto::new("author", "nobody"));
    let (plain, cached) =
        (make_session(model.clone()), make_session_with(model, cache.make_options()).unwrap());
    assert_eq!(cached.metadata().unwrap(), plain.metadata().unwrap());
    assert_eq!(run_without_warnings(Ok(cached)), 5.0);
}

#[test]
fn cached_session_keeps_overridable_initializer() {
    let (cache, mut model) = (Cache::new(), make_add_model(5.0));
    model
        .graph
        .as_mut()
        .unwrap()
        .input
        .push(ValueInfoProto::new("w", &make_float_type("1024")).unwrap());
    let cached = make_session_with(model, cache.make_options()).unwrap();
    let outputs =
        cached.run([("x", make_vector(&[1.0])), ("w", make_vector(&[2.0; 1024]))]).unwrap();
    assert_eq!((get_floats(&outputs, "y")[0], run_without_warnings(Ok(cached))), (3.0, 5.0));
}

#[test]
fn cache_evicts_entries_of_a_rewritten_file() {
    let cache = Cache::new();
    let [path, other] = ["m.onnx", "other.onnx"].map(|name| cache.0.path().join(name));
    for (path, value) in [(&other, 9.0), (&path, 1.0), (&path, 2.0), (&path, 3.0)] {
        Model::new(make_add_model(value)).save(path, SaveOptions::new()).unwrap();
        assert_eq!(run_without_warnings(Session::open(path, &cache.make_options())), value);
    }
    // Each entry has a lock file.
    assert_eq!(
        (cache.list_entries().len(), cache.get_directory().read_dir().unwrap().count()),
        (2, 4)
    );
}

#[test]
fn cache_keeps_entries_for_other_options_and_edits_of_one_file() {
    let cache = Cache::new();
    let path = cache.0.path().join("m.onnx");
    Model::new(make_add_model(1.0)).save(&path, SaveOptions::new()).unwrap();
    run_without_warnings(Session::open(&path, &cache.make_options()));
    run_without_warnings(Session::open(
        &path,
        &cache.make_options().optimization(OptimizationLevel::Basic),
    ));
    let mut model = Model::open(&path).unwrap();
    model.replace("w", &make_vector(&[2.0; 1024]).into()).unwrap();
    assert_eq!(run_without_warnings(Session::from_model(&model, &cache.make_options())), 2.0);
    assert_eq!(cache.list_entries().len(), 3);
}

#[test]
fn cache_size_evicts_the_least_recently_used_entry() {
    let cache = Cache::new();
    run_without_warnings(make_session_with(make_add_model(1.0), cache.make_options()));
    let first = cache.list_entries().remove(0);
    let entry_size: u64 =
        cache.list_files().iter().map(|(path, _)| path.metadata().unwrap().len()).sum();
    let make_limited_options = || cache.make_options().cache_size(entry_size * 5 / 2);
    let evicted = make_session_with(make_add_model(2.0), make_limited_options());
    let second = cache.list_entries().into_iter().find(|entry| *entry != first).unwrap();
    for value in [1.0, 3.0] {
        assert_eq!(
            run_without_warnings(make_session_with(make_add_model(value), make_limited_options())),
            value
        );
    }
    assert_eq!((first.exists(), second.exists(), cache.list_entries().len()), (true, false, 2));
    assert_eq!(run_without_warnings(evicted), 2.0);
}

#[test]
fn cache_eviction_deletes_pending_entry_only_if_abandoned() {
    let cache = Cache::new();
    let create_directory = |name: String| {
        let path = cache.get_directory().join(name);
        fs::create_dir_all(&path).unwrap();
        fs::write(path.join("manifest"), "first\nsecond\n").unwrap();
        path
    };
    let [foreign, abandoned, locked] = [("a", ""), ("b", ".draft-x"), ("c", ".draft-x")]
        .map(|(digit, suffix)| create_directory(digit.repeat(32) + suffix));
    let lock = fs::File::create(locked.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    assert_eq!(
        run_without_warnings(make_session_with(
            make_add_model(1.0),
            cache.make_options().cache_size(0)
        )),
        1.0
    );
    assert_eq!([foreign, abandoned, locked].map(|path| path.exists()), [true, false, true]);
}
