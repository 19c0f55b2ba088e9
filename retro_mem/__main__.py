from retro_mem.cli.main import main

main(prog_name="retro-mem")
