from goldmatrix.cli import main

main()
