// With glibc's allocator, a quarter of an import's CPU time went to allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    fleet_agent_operator::main()
}
