from vllm_logits.cli import main

if __name__ == "__main__":
    main()
