from dataservice.cli import main

main()
