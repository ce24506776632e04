from bbstan.cli import main

main()
