//! Child processes, ports and scratch files that never outlive the test run.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use crate::until;

/// Waits until our end of its input closes, which happens however we end, and then cleans up.
const REAPER: &str = r#"trap '' INT TERM HUP; read -r _
for pid in $(ls "$1/pids"); do kill -9 "$pid"; done
[ -n "$KEEP_BED" ] || { sleep 1; rm -rf "$1"; }"#;

static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    let root = std::env::temp_dir().join(format!("fleet-agent-operator-{}", std::process::id()));
    fs::create_dir_all(root.join("pids")).unwrap();
    let mut reaper = Command::new("sh");
    reaper.args(["-c", REAPER, "reaper"]).arg(&root).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    (root, reaper.spawn().unwrap())
});

pub fn scratch_dir(name: &str) -> PathBuf {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let dir = ROOT.0.join(format!("{name}-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
    fs::create_dir_all(&dir).unwrap();
    dir
}

pub fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// One of the programs that `scripts/install-tools` provides.
pub fn tool(name: &str) -> Command {
    let dir = std::env::var_os("TEST_BIN").map_or_else(|| project_file(".tools/bin"), PathBuf::from);
    assert!(dir.join(name).exists(), "{name} is not in {}. Run scripts/install-tools.", dir.display());
    let mut command = Command::new(dir.join(name));
    // Go programs, which would spend much of a short life collecting garbage.
    command.env("GOGC", std::env::var("GOGC").unwrap_or_else(|_| "400".to_owned()));
    // A dozen of them share the cores, so their idle threads would spin on each other's time.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    command.env("GOMAXPROCS", std::env::var("GOMAXPROCS").unwrap_or_else(|_| cores.div_ceil(2).to_string()));
    command
}

/// Below the range from which the kernel picks, so that no connection takes it before its listener does.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(rand::random_range(0..12_000)));
    let mut candidates = std::iter::repeat_with(|| 20_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 12_000) as u16);
    candidates.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(name: &str, command: &mut Command) -> Self {
        let log = scratch_dir(name).join("log");
        let file = File::create(&log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        let process = Self { child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")), log };
        fs::write(process.pid_file(), "").unwrap();
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn pid_file(&self) -> PathBuf {
        ROOT.0.join("pids").join(self.pid().to_string())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_file(&self) -> &Path {
        &self.log
    }

    /// A line of `/proc/PID/status`, such as `VmRSS` or its peak `VmHWM`.
    pub fn memory_mib(&self, line: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let mut words = status.lines().find(|found| found.starts_with(line)).unwrap().split_whitespace();
        words.nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn forget_peak_memory(&self) {
        fs::write(format!("/proc/{}/clear_refs", self.pid()), "5").unwrap();
    }

    /// User and system time so far, to a hundredth of a second.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
        after_name.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    pub fn open_files(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    pub fn signal(&self, name: &str) {
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.pid())]).status().unwrap().success());
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap();
        status.inspect(|_| drop(fs::remove_file(self.pid_file())))
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert!(self.exit_status().is_none(), "the process has ended:\n{}", self.log());
    }

    pub fn terminate(&mut self) -> ExitStatus {
        self.signal("TERM");
        until("the process ends", || self.exit_status())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = fs::remove_file(self.pid_file());
        let _ = self.child.wait();
    }
}
