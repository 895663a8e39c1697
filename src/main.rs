fn main() {
    rekap::cli::main()
}
