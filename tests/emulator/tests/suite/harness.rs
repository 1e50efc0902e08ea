//! Runs the body of a test in a child process under `scripts/emulate`, and wraps the driver calls that tests need.

use std::ffi::{CString, c_void};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::{Arc, LazyLock};
use std::{env, fs, ptr, thread};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream};
use half::bf16;

// Read at run time, since a cached build may come from another clone.
static PACKAGE_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| env::var_os("CARGO_MANIFEST_DIR").unwrap().into());
pub static EMULATE_SCRIPT: LazyLock<PathBuf> = LazyLock::new(|| PACKAGE_DIRECTORY.join("../../scripts/emulate"));
pub static KERNEL_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| PACKAGE_DIRECTORY.join("tests/suite/kernels"));
/// Set in the child process, to the path of the test kernels.
const FATBIN_VARIABLE: &str = "RETORT_EMULATOR_TEST_FATBIN";

static LIBRARY_DIRECTORY: LazyLock<String> =
    LazyLock::new(|| run_command(Command::new(&*EMULATE_SCRIPT).arg("--print-directory")).0.trim().to_owned());

static FATBIN_PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulator_tests.fatbin");
    let mut nvcc = Command::new(find_nvcc());
    for architecture in [75, 80, 90] {
        nvcc.arg(format!("-gencode=arch=compute_{architecture},code=[sm_{architecture},compute_{architecture}]"));
    }
    run_command(nvcc.args(["--fatbin", "--no-compress", "all.cu", "-o"]).arg(&path).current_dir(&*KERNEL_DIRECTORY));
    path
});

fn find_nvcc() -> PathBuf {
    let cache_directory =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cache")));
    let cached = cache_directory.map(|directory| directory.join("retort/cuda-13/nvidia/cu13/bin/nvcc"));
    env::var_os("NVCC").map(PathBuf::from).or(cached.filter(|path| path.exists())).unwrap_or("nvcc".into())
}

/// The standard output and error of a command that must succeed.
pub fn run_command(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    (stdout, stderr)
}

pub struct Outcome {
    pub stderr: String,
    pub report: serde_json::Value,
}

/// Runs the calling test again under `scripts/emulate OPTIONS`, where this call runs `body` and exits.
/// So a test can call it only once.
pub fn emulate(options: &[&str], body: impl FnOnce(&Gpu)) -> Outcome {
    if env::var_os(FATBIN_VARIABLE).is_some() {
        let context = CudaContext::new(0).unwrap();
        body(&Gpu { stream: context.new_stream().unwrap() });
        process::exit(0);
    }
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(&*EMULATE_SCRIPT);
    command.args(["--report", "report.json"]).args(options).arg(env::current_exe().unwrap());
    command.args(["--exact", "--include-ignored", "--nocapture", thread::current().name().unwrap()]);
    command.env("RETORT_EMULATOR_DIR", &*LIBRARY_DIRECTORY).env(FATBIN_VARIABLE, &*FATBIN_PATH);
    let (_, stderr) = run_command(command.current_dir(&directory));
    // Only a child that initialized the driver writes the report, so this also shows that `body` ran.
    let report = serde_json::from_slice(&fs::read(directory.path().join("report.json")).unwrap()).unwrap();
    Outcome { stderr, report }
}

pub fn read_fatbin() -> Vec<u8> {
    fs::read(env::var_os(FATBIN_VARIABLE).unwrap()).unwrap()
}

pub fn check(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

/// Multiples of 1/64 in [-1, 1), which bfloat16 holds exactly.
pub fn generate_values(count: usize, seed: u64) -> Vec<bf16> {
    let states =
        std::iter::successors(Some(seed), |state| Some(state.wrapping_mul(0x5851_F42D_4C95_7F2D).wrapping_add(1)));
    states.skip(2).take(count).map(|state| bf16::from_f32((state >> 57) as f32 / 64.0 - 1.0)).collect()
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 2],
    pub thread_count: u32,
    pub shared_bytes: u32,
    pub is_dependent: bool,
}

impl Shape {
    pub const fn new(block_count: u32, thread_count: u32) -> Self {
        Self { grid: [block_count, 1], thread_count, shared_bytes: 0, is_dependent: false }
    }
}

/// The parameter of every kernel in `kernels/all.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Params {
    pub output: u64,
    pub input: u64,
    pub is_faulty: u64,
}

pub struct Gpu {
    stream: Arc<CudaStream>,
}

// SAFETY, for all calls below: each pointer refers to a live local of the type and size that the call expects.
impl Gpu {
    pub fn get_stream(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    pub fn get_context(&self) -> &CudaContext {
        self.stream.context()
    }

    pub fn allocate(&self, byte_count: usize) -> u64 {
        let mut address = 0;
        check(unsafe { sys::cuMemAlloc_v2(&mut address, byte_count) });
        address
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> u64 {
        let address = self.allocate(size_of_val(values));
        check(unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, values.as_ptr().cast(), size_of_val(values), self.get_stream())
        });
        address
    }

    pub fn download<T: Pod>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); count];
        let byte_count = count * size_of::<T>();
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), address, byte_count, self.get_stream()) });
        values
    }

    pub fn synchronize(&self) -> CUresult {
        unsafe { sys::cuStreamSynchronize(self.get_stream()) }
    }

    pub fn load_function(&self, image: &[u8], name: &str) -> Result<sys::CUfunction, CUresult> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        let (image, name) = ([image, &[0]].concat(), CString::new(name).unwrap());
        unsafe {
            sys::cuModuleLoadData(&mut module, image.as_ptr().cast()).result().map_err(|error| error.0)?;
            sys::cuModuleGetFunction(&mut function, module, name.as_ptr()).result().map_err(|error| error.0)?;
        }
        Ok(function)
    }

    pub fn get_function(&self, name: &str) -> sys::CUfunction {
        self.load_function(&read_fatbin(), name).unwrap()
    }

    /// Each of `arguments` is at least as large as the parameter in its position.
    pub fn launch_function<T>(&self, function: sys::CUfunction, shape: Shape, arguments: &[T]) -> CUresult {
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: shape.grid[0],
            gridDimY: shape.grid[1],
            gridDimZ: 1,
            blockDimX: shape.thread_count,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes,
            hStream: self.get_stream(),
            attrs: &mut attribute,
            numAttrs: shape.is_dependent.into(),
        };
        let mut pointers: Vec<*mut c_void> = arguments.iter().map(|value| ptr::from_ref(value) as _).collect();
        unsafe { sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), ptr::null_mut()) }
    }

    pub fn launch(&self, name: &str, shape: Shape, output: u64, input: u64, is_faulty: bool) {
        let params = Params { output, input, is_faulty: is_faulty.into() };
        check(self.launch_function(self.get_function(name), shape, &[params]));
    }

    pub fn capture(&self, enqueue: impl FnOnce()) -> Result<sys::CUgraphExec, CUresult> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        unsafe {
            check(sys::cuStreamBeginCapture_v2(self.get_stream(), mode));
            enqueue();
            sys::cuStreamEndCapture(self.get_stream(), &mut graph).result().map_err(|error| error.0)?;
            check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            check(sys::cuGraphDestroy(graph));
        }
        Ok(executable)
    }

    pub fn launch_graph(&self, graph: sys::CUgraphExec) {
        check(unsafe { sys::cuGraphLaunch(graph, self.get_stream()) });
    }
}
