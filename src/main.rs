fn main() -> std::process::ExitCode {
    fleet_agent_operator::main()
}
