from opweave_server.cli import main

main()
