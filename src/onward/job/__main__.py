from onward.job import main

if __name__ == "__main__":
    main()
