@echo off
rem On a new Windows, "python" only opens the Store, while an installer leaves "py".
set "PYTHON=py"
python --version >nul 2>nul
if %errorlevel% equ 0 set "PYTHON=python"
